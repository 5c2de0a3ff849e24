"""The tests, in folders that mirror pipeline/shardsmith/. Their helpers are in `support`."""
