"""The models that a server offers: what each is, which are loaded, and how a request gets hold of one."""
