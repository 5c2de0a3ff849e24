"""`doctor`: what a tokenizer is, and what in it can go wrong in training."""

from shardsmith.chat.examination import Examination, examine
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.errors import ConfigError
from shardsmith.core.results import Diagnosis, SpecialTokens, Symptom
from shardsmith.formats.base import id_bits
from shardsmith.tokenizer import special, symptoms
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files import model_config
from shardsmith.tokenizer.loading import OpenedTokenizer, encoder_for, open_tokenizer

_ORDER = ("error", "warning", "note")


def doctor(config: TokenizerConfig) -> Diagnosis:
    opened = open_tokenizer(config.tokenizer, [], for_bulk=False)
    try:
        return _diagnose(opened, config)
    except LibraryError as error:
        raise ConfigError(
            f"The tokenizer {opened.name} fails on a test text: {error}. Correct the file, or download it again."
        ) from None


def _diagnose(opened: OpenedTokenizer, config: TokenizerConfig) -> Diagnosis:
    backend, claims = opened.backend, opened.claims
    vocabulary = backend.build_vocabulary()
    declared = {role: special.stated(backend, claims, role) for role in ("bos", "eos", "pad")}
    tokens, found = _resolve(opened, config)
    found += symptoms.check_files(opened, declared)
    if tokens:
        found += symptoms.check_roles(opened, tokens, declared)
    dropped = symptoms.dropped_bytes(backend, vocabulary)
    found += symptoms.check_vocabulary(opened, vocabulary, dropped)

    examined = Examination()
    if tokens:
        examined = examine(encoder_for(opened, tokens, []), claims, config)
        # The template itself says more than the names of tokens do.
        found = [symptom for symptom in found if not (examined.chat and symptom.kind == "turn_end_differs")]
        found += examined.symptoms

    path = config.model_config
    expected = model_config.read_model(path) if path else model_config.model_of(claims.model, "config.json")
    if expected:
        found += model_config.too_few_rows(expected, backend.size - 1, "The tokenizer's", backend.size)
    if path and expected and tokens:
        found += model_config.other_tokens(expected, backend, tokens.bos, tokens.eos, None)
    return Diagnosis(
        ok=all(symptom.severity != "error" for symptom in found),
        tokenizer=opened.name,
        model=backend.kind,
        bos=tokens.bos if tokens else None,
        eos=tokens.eos if tokens else None,
        pad=tokens.pad if tokens else None,
        declared=declared,
        base_vocabulary=backend.base_size,
        with_added_tokens=vocabulary.size - len(vocabulary.gaps),
        vocabulary_size=vocabulary.size,
        embedding_rows=expected.rows if expected else None,
        suggested_rows=model_config.suggested_rows(vocabulary.size),
        gaps=len(vocabulary.gaps),
        id_bits=id_bits(vocabulary.size),
        dropped_bytes=dropped,
        chat_template=examined.chat.origin if examined.chat else None,
        sample=examined.sample,
        further_samples=examined.further_samples,
        rejected_samples=examined.rejected_samples,
        findings=sorted(found, key=lambda symptom: _ORDER.index(symptom.severity)),
    )


def _resolve(opened: OpenedTokenizer, config: TokenizerConfig) -> tuple[SpecialTokens | None, list[Symptom]]:
    """What stops `run` is a finding here, unless it is an option that is at fault."""
    try:
        return special.resolve(opened.backend, opened.claims, config), []
    except special.UndecidedToken as error:
        risk = "Data and model may end up with different tokens for it, and then generation never stops."
        return None, [Symptom(kind="token_unsettled", severity="error", fact=error.fact, risk=risk, fix=error.fix)]
