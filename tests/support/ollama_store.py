"""Writes models as ollama stores them."""

import hashlib
import json


def store(root, place, renderer="", **layers):
    """`place` is NAME/TAG. A layer is bytes, text, or a value to write as JSON."""

    def blob(kind, content):
        data = content if isinstance(content, bytes | str) else json.dumps(content)
        data = data if isinstance(data, bytes) else data.encode()
        (root / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    manifest = root / "manifests/registry.ollama.ai/library" / place
    for folder in (root / "blobs", manifest.parent):
        folder.mkdir(parents=True, exist_ok=True)
    listed = [blob(kind, content) for kind, content in layers.items()]
    manifest.write_text(json.dumps({"config": blob("config", {"renderer": renderer}), "layers": listed}))
