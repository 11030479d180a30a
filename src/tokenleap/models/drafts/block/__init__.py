"""Block drafts: DFlash, DFlash2 and DSpark. One pass over an anchor and masks predicts several tokens."""
