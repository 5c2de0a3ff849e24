"""Each check and repair, written once, as a function of a batch. Rules know no storage, format or Ray."""
