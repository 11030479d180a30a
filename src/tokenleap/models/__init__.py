"""Target and draft networks, written against the backends' `Ops`, and the code that loads and runs them."""
