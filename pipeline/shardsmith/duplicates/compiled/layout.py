"""The constants that the compiled loops share with their callers."""

BINS = 128
"""A document's signature has this many MinHash values."""
ANCHOR_BITS = 7
"""An n-gram is an anchor if these bits of its hash are zero, as they are for one in eight."""
TAG_BITS = 24
"""An anchor's record holds the top of the n-gram's hash, and in these low bits a tag of the document."""

# What is known of an n-gram: nothing, since it is no anchor, or else how many documents hold it.
UNSAMPLED, RARE, TEMPLATE, BOILERPLATE = range(4)

# What `compare_ngrams` counts for each pair. The shared n-grams of each kind come first, at the index of the kind.
UNION, COUNTS = 4, 5
