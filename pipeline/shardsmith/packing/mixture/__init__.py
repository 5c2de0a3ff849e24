"""Decide which documents `pack` takes, and how often.

1. `recipe` turns the options into sources and phases.
2. `survey` counts the tokens of each source. `selection` tells it which sources a document belongs to.
3. `budget` works out how many tokens each source must give in each phase.
4. `plan` finds the documents at which those numbers are reached, in the random `order` of each source.
5. `drawing` is the first round of the shuffle, which copies the planned documents to their places.
"""
