"""Keep credentials out of everything that is printed or stored."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile("key|secret|token(?!s$)|password|credential|connection_string|authorization", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)$")
# A shorter value, such as the `r` of `sp=r`, is no secret, and would be found in many words.
_SHORTEST_SECRET = 6

# `pathlib` turns `http://host` into `http:/host`, so one slash is enough. The second branch is for a password
# that holds a slash or a question mark.
_USER_INFO = re.compile(r"(://|(?<=\w\w):/(?=[^/]*:))([^/?]*@|[^/:?\[]*:(?!\d+[/?]).*?@(?:[^/?]*@)?)")
_NEXT_IN_CHAIN = re.compile(r"::(?=\w[\w+.-]*:(?:/|:))")
# Outside HTTP, a question mark may be a glob's. It starts a query if `name=` follows it, if it comes between a
# file's suffix and a word, or if only a long token follows it.
# Likewise a `#` may be part of a key, and starts a fragment only if `name=` follows it.
_QUERY = re.compile(r"[?#]&?[A-Za-z][\w.%-]*(=|%3[Dd])|\?[\w%+=-]{12,}$")
_QUERY_AFTER_SUFFIX = re.compile(r"\.[A-Za-z]\w+(\?)\w{3}[^/]*$")
_URL_IN_TEXT = re.compile(r"""(?<=\w\w):/\S*?(?=['"]?[,.:;)\]>]*(?:\s|$))""")
_ENCODED_USER_INFO = re.compile(r"(%3A(?:%2F%2F|//))(?:(?!%2F)[^\s/])*%40", re.IGNORECASE)
_ENCODED_QUERY = re.compile(r"""%(?:25)?3F[A-Za-z][\w.-]*(?:=|%(?:25)?3D)[^\s'"]*""", re.IGNORECASE)
# The rest of a query that holds a space.
_LATER_PARAMETER = re.compile(r"""&[A-Za-z][\w.-]*=[^\s'"]*""")


def redact_url(url: str) -> str:
    """Return one URL, or a chain of URLs, without user info, query and fragment. A local path stays as it is."""
    if "://" not in url:
        return url
    return "::".join(_split(link)[0] for link in _NEXT_IN_CHAIN.split(url))


def _split(url: str) -> tuple[str, str, str]:
    """Return the public part of a URL, its user info, and its query with any fragment."""
    user = ""
    if (found := _USER_INFO.search(url)) and found.start() == url.find(":/"):
        url, user = url[: found.end(1)] + url[found.end() :], found[2].removesuffix("@")
    if re.match(r"(\w+::)*https?:/", url, re.IGNORECASE):
        public, *private = re.split("[?#]", url, maxsplit=1)
        return public, user, "".join(private)
    starts = [len(url)]
    if found := _QUERY.search(url):
        starts.append(found.start())
    if found := _QUERY_AFTER_SUFFIX.search(url):
        starts.append(found.start(1))
    return url[: min(starts)], user, url[min(starts) + 1 :]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove the user info and query from every URL in a text, and hide the given secrets wherever they stand.

    >>> redact("Cannot read s3://bucket/part-?.jsonl?sig=abc: denied")
    'Cannot read s3://bucket/part-?.jsonl: denied'
    """
    if ":/" in text:
        text = "\n".join(map(_redact_line, text.split("\n")))
    if "%" in text:
        text = _ENCODED_QUERY.sub("", _ENCODED_USER_INFO.sub(r"\1", text))
    spellings = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
    for secret in sorted(spellings, key=len, reverse=True):
        pattern = re.escape(secret) if len(secret) >= _SHORTEST_SECRET else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def _redact_line(line: str) -> str:
    def public(found: re.Match[str]) -> str:
        is_http = line[: found.start()].lower().endswith(("http", "https"))
        scheme = "http" if is_http else "any"
        links = _NEXT_IN_CHAIN.split(scheme + found[0])
        return "::".join(_split(link)[0] for link in links).removeprefix(scheme)

    redacted = _URL_IN_TEXT.sub(public, line)
    return redacted if redacted == line else _LATER_PARAMETER.sub("", redacted)


def secrets_in(value: object, name: str = "") -> Iterator[str]:
    """Yield the secrets of settings or storage options: values with a telling name, and the private parts of URLs."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str) and value:
        if _SECRET_NAME.search(name):
            yield value
        if ":/" in value or "?" in value:
            for link in _NEXT_IN_CHAIN.split(value):
                _, user, query = _split(link)
                values = [pair.partition("=")[2] for pair in re.split("[&#]", query)]
                parts = user, user.partition(":")[2], query, *values
                yield from (part for part in parts if len(part) >= _SHORTEST_SECRET)


def secrets_in_environment() -> list[str]:
    """Return the values of variables such as `AWS_SECRET_ACCESS_KEY` and `HF_TOKEN`."""
    named = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return [value for value in named if len(value) >= _SHORTEST_SECRET]
