"""The target architectures, one file each. `registry` lists them."""
