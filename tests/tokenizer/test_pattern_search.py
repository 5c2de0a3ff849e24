"""The search for the spellings of special tokens."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardsmith.tokenizer.pattern_search import MultiPatternSearch


@given(st.lists(st.text("<|é", min_size=1, max_size=3), max_size=3), st.lists(st.text("<|éa", max_size=7)))
def test_a_text_is_found_if_and_only_if_it_holds_a_token(tokens, texts):
    column = pa.array(["<", *texts, "|"], pa.large_string())[1:-1]
    expected = [any(token in text for token in tokens) for text in texts]
    assert MultiPatternSearch(tokens).find_any(column).tolist() == expected
