"""The state of one trace: abstract values, guards, effects and storage, and the region that is made of them."""
