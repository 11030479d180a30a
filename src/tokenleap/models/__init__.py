"""The networks, each written once against `Ops`, and what loads and runs them."""
