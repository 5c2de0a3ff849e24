"""Find the properties of a tokenizer that can harm training. `doctor` reports each with a risk and a fix."""

import codecs
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from shardsmith.core.batch import flatten
from shardsmith.core.errors import some_of
from shardsmith.core.results import SpecialTokens, Symptom, Token
from shardsmith.tokenizer import special
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.files.tokenizer_json import parsed, sections_of
from shardsmith.tokenizer.kernels import library
from shardsmith.tokenizer.loading import OpenedTokenizer, renumberings
from shardsmith.tokenizer.vocabulary import UNKNOWN, Vocabulary

# Names are compared by their letters alone.
_DOCUMENT_ENDS = ("endoftext", "endofsentence", "eos", "endofdocument")
_RISKS = {
    "bos": "Prompts may start with another token than the training documents did.",
    "eos": "Generation may wait for a token that ends no document, and never stop.",
    "pad": "Padding may be trained on, or a real token masked.",
}
# Each thing that a lossy tokenizer may lose, with a text that shows the loss.
_LOSSES = {
    "line breaks": "a\nb",
    "tabs": "a\tb",
    "repeated spaces": "a   b",
    "capitals": "aB",
    "accents": "aéb",
    "control characters": "a\x01b",
    "Chinese": "a文",
    "emoji": "a😀",
}


def _symptom(kind: str, severity: Literal["error", "warning", "note"], fact: str, risk: str, fix: str) -> Symptom:
    return Symptom(kind=kind, severity=severity, fact=fact, risk=risk, fix=fix)


def check_files(opened: OpenedTokenizer, declared: dict[str, list[Token]]) -> Iterator[Symptom]:
    backend, claims = opened.backend, opened.claims
    for role, tokens in declared.items():
        by_origin: dict[str, set[int]] = {}
        for token in tokens:
            by_origin.setdefault(token.origin, set()).add(token.id)
        # A model may stop on several tokens, so lists need only overlap.
        if by_origin and not set.intersection(*by_origin.values()):
            fact = f"The files disagree on {_name(role)}: {special.listed(tokens)}."
            fix = f"Make them name one token; until then, choose with --{role}."
            yield _symptom("files_disagree", "warning", fact, _RISKS[role], fix)
        for origin, text in special.spellings(claims, role).items():
            if role != "eos" and backend.token_to_id(text) is None:
                fact = f"{origin} declares the {_name(role)} token {text!r}, which is not in the vocabulary."
                risk = "transformers gives it a new id, for which the embedding may have no row."
                yield _symptom("token_missing", "warning", fact, risk, "Declare a token that the vocabulary has.")
    config = claims.by_name["tokenizer_config.json"]
    if "tokenizer.json" in opened.files and config.get("add_bos_token") not in (None, bool(claims.before)):
        fact = (
            f"add_bos_token is {config['add_bos_token']}, but tokenizer.json adds {'a' if claims.before else 'no'} BOS."
        )
        fix = "Make them agree, and make the shards with --bos or --no-bos to match."
        yield _symptom("files_disagree", "warning", fact, _RISKS["bos"], fix)
    spec = _without_vocabulary(opened)
    yield from _saved_settings(spec)
    yield from _odd_special_tokens(spec.get("added_tokens") or [], config)
    for fact in renumberings(backend):
        risk = "Library versions that obey the file give other ids."
        yield _symptom("renumbered", "warning", fact, risk, "Number the added tokens in sequence.")
    if library.IS_OLD:
        risk = "Encoding is many times slower, and an output that was begun with 1.x cannot be added to."
        fix = "Give shardsmith an environment without transformers, which requires the older library."
        yield _symptom("old_library", "note", f"tokenizers {library.VERSION} is installed, not 1.x.", risk, fix)


def _name(role: str) -> str:
    return role if role == "pad" else role.upper()


def _without_vocabulary(opened: OpenedTokenizer) -> dict[str, Any]:
    data = opened.found.get("tokenizer.json", b"{}").removeprefix(codecs.BOM_UTF8)
    sections = sections_of(data)
    dropout = parsed(sections_of(sections.pop("model", b"{}")), "dropout")
    return {name: parsed(sections, name) for name in sections} | {"dropout": dropout}


def _saved_settings(spec: dict[str, Any]) -> Iterator[Symptom]:
    risks = {
        "truncation": "Tools that load the file as it is cut every longer document, and lose its end and its EOS.",
        "padding": "Tools that load the file as it is write padding into their shards, with no mask.",
        "dropout": "Tools that load the file as it is give other ids on every run.",
    }
    for name, risk in risks.items():
        if value := spec.get(name):
            at = f" at {value['max_length']:,} tokens" if isinstance(value, dict) and "max_length" in value else ""
            fix = f"Set `{name}` to null in the file. shardsmith turns it off by itself."
            yield _symptom(f"saved_{name}", "warning", f"tokenizer.json has saved {name}{at}.", risk, fix)


def _odd_special_tokens(added: list[dict[str, Any]], config: dict[str, Any]) -> Iterator[Symptom]:
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens")
    lists = {
        "tokenizer.json": [token["content"] for token in added if token.get("special") or not token["content"]],
        "tokenizer_config.json": [text for text in extra if isinstance(text, str)] if isinstance(extra, list) else [],
    }
    for origin, texts in lists.items():
        if repeated := [repr(text) for text, count in Counter(texts).items() if count > 1]:
            fact = f"{origin} repeats the special token {some_of(repeated, 5)}."
            risk = "Libraries keep one of the ids, and shift those after it, so they can disagree."
            yield _symptom("repeated_special_token", "warning", fact, risk, "List each token once.")
        if any(not text.strip() for text in texts):
            risk = "It matches everywhere or nowhere, and a library that skips it shifts the ids after it."
            fix = "Give it a spelling, such as <|reserved_0|>."
            yield _symptom("empty_special_token", "warning", f"{origin} has an empty special token.", risk, fix)


def check_roles(opened: OpenedTokenizer, tokens: SpecialTokens, declared: dict[str, list[Token]]) -> Iterator[Symptom]:
    backend, eos = opened.backend, tokens.eos
    declares_eos_as_pad = any(token.id == eos.id for token in declared["pad"])
    if tokens.pad.id == eos.id or declares_eos_as_pad:
        fact = f"pad = EOS ({eos.text!r})" + ("." if declares_eos_as_pad else ", for want of a padding token.")
        risk = "A collator that masks by id masks every real EOS too, and the model never learns to stop."
        other = f"pad with {tokens.pad.text!r}" if tokens.pad.id != eos.id else "pad with an unused special token"
        fix = f"Make labels from attention_mask, or {other}. `repair` unmasks such rows."
        yield _symptom("pad_is_eos", "warning", fact, risk, fix)
    opener = tokens.bos or next(iter(declared["bos"]), None)
    if opener and opener.id == eos.id:
        risk = "A tool that adds both writes it twice between documents, which can teach the model to stop at once."
        fix = "Add it once, after each document" + (", with --no-bos." if tokens.bos else ", as shardsmith does.")
        yield _symptom("bos_is_eos", "note", f"BOS = EOS ({eos.text!r}).", risk, fix)
    elif opener and not tokens.bos:
        fact = f"BOS {opener.text!r} is declared, but not added."
        yield _symptom("bos_not_added", "note", fact, _RISKS["bos"], "If the model is to see it, use --bos true.")
    if eos.text not in backend.special:
        risk = "Its spelling in any text becomes a real EOS in other tools, and decoding does not hide it."
        fact = f"EOS {eos.text!r} is not marked as special."
        yield _symptom("eos_not_special", "warning", fact, risk, "List it in added_tokens with `special: true`.")
    yield from _ends(opened, eos)


def _ends(opened: OpenedTokenizer, eos: Token) -> Iterator[Symptom]:
    def named(names: tuple[str, ...]) -> list[str]:
        return [text for text in opened.backend.special if special.letters(text) in names and text != eos.text]

    if special.letters(eos.text) in special.TURN_ENDS and (ends := named(_DOCUMENT_ENDS)):
        fact = f"EOS {eos.text!r} is the end of a chat turn; the end of a document is {ends[0]!r}."
        risk = "Documents that end in it blur the two, and differ from what the base model was trained on."
        yield _symptom("eos_ends_turn", "warning", fact, risk, f"For plain text, use --eos {ends[0]!r}.")
    elif special.letters(eos.text) not in special.TURN_ENDS and (turns := named(special.TURN_ENDS)):
        fact = f"EOS {eos.text!r} is the end of a document; the end of a chat turn is {turns[0]!r}."
        risk = "A chat model that stops only on EOS runs on past its turn."
        fix = "For chat, list both under eos_token_id in generation_config.json."
        yield _symptom("turn_end_differs", "note", fact, risk, fix)


def _respelled(backend: Backend, vocabulary: Vocabulary, texts: list[str]) -> list[bytes]:
    spelled: list[bytes] = vocabulary.decode_bytes(*flatten(backend.encode(texts))).to_pylist()
    return spelled


def dropped_bytes(backend: Backend, vocabulary: Vocabulary) -> list[int]:
    """Return the bytes that reach the model and leave no trace, not even the unknown token."""
    # Together, these characters hold every byte that UTF-8 has.
    points = [*range(0xC0), *range(0xC0, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000), 0x10000]
    texts = [f"a{chr(point)}b" for point in (*points, *range(0x40000, 0x110000, 0x40000))]
    dropped: set[int] = set()
    for given, spelled in zip(backend.normalize(texts), _respelled(backend, vocabulary, texts), strict=True):
        if UNKNOWN not in spelled and not (backend.drops_whitespace and len(given.decode().split()) > 1):
            dropped |= set(given) - set(spelled) - {0x20}
    return sorted(dropped)


def check_vocabulary(opened: OpenedTokenizer, vocabulary: Vocabulary, dropped: list[int]) -> Iterator[Symptom]:
    backend, size, gaps = opened.backend, vocabulary.size, vocabulary.gaps
    if len(gaps):
        fact = f"There are gaps: {len(gaps):,} id(s) have no token, from {gaps[0]:,} to {gaps[-1]:,}."
        risk = f"An embedding sized by the count of tokens, {size - len(gaps):,}, has no row for the highest ids."
        yield _symptom("gaps", "warning", fact, risk, f"Size it by the highest id: at least {size:,} rows.")
    if size > 1 << 16:
        risk = "Stored as uint16, the default of Dolma, OLMo and nanoGPT, high ids wrap around with no error."
        severity: Literal["warning", "note"] = "warning" if backend.base_size <= 1 << 16 else "note"
        fact = f"The highest id, {size - 1:,}, needs 32 bits."
        yield _symptom("wide_ids", severity, fact, risk, "Tell the writer and the trainer to use 4 bytes for each id.")
    if dropped:
        fact = f"It silently drops the bytes {some_of((f'0x{byte:02X}' for byte in dropped), 12)}."
        risk = "Text with them is trained on in a changed form, and the model can never write them."
        yield _symptom("drops_bytes", "warning", fact, risk, "Add them to the vocabulary. `run` rejects such text.")
    texts = list(_LOSSES.values())
    kept = (backend.decode(ids) for ids in backend.encode(texts))
    if lost := [name for (name, text), back in zip(_LOSSES.items(), kept, strict=True) if text not in back]:
        risk = "The model can neither read nor write them, which matters most for code and other languages."
        fix = "Use a byte-level tokenizer if you need them. `run` marks changed documents as not `exact`."
        yield _symptom("changes_text", "warning", f"It does not keep {', '.join(lost)}.", risk, fix)
