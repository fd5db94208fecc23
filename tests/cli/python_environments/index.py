"""Writes tiny wheels and conda packages, and serves them behind a password."""

import base64
import hashlib
import http.server
import io
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import Any

# Stands for conda's Python: the system's, which takes the prefix for its own.
PYTHON = {
    "bin/python": "->/usr/bin/python3",
    "pyvenv.cfg": "home = /usr/bin\n",
    f"lib/python3.{sys.version_info[1]}/site-packages/README": "",
}


def wheel(folder: Path, name: str, version: str, *needs: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(
            f"{name}.py", f"VERSION = '{version}'\n{os.environ.get('EXTRA', '')}"
        )
        file.writestr(
            f"{info}/METADATA",
            metadata + "".join(f"Requires-Dist: {it}\n" for it in needs),
        )
        file.writestr(
            f"{info}/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        file.writestr(f"{info}/RECORD", "")


def conda(channel: Path, name: str, version: str) -> None:
    site = f"lib/python3.{sys.version_info[1]}/site-packages"
    files = {
        f"{site}/{name}.py": f"VERSION = '{version}'\n{os.environ.get('EXTRA', '')}",
        f"{site}/{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"etc/conda/activate.d/{name}.sh": f'false\nexport {name.upper()}_HOME="$CONDA_PREFIX"\n',
    }
    files = PYTHON if name == "python" else files
    about = {
        "name": name,
        "version": version,
        "build": "0",
        "build_number": 0,
        "depends": [],
    }
    about |= {"subdir": "noarch", "noarch": "generic"}
    path = channel / "noarch" / f"{name}-{version}-0.tar.bz2"
    path.parent.mkdir(parents=True, exist_ok=True)
    own = {
        "info/index.json": json.dumps(about),
        "info/files": "".join(f"{it}\n" for it in files),
    }
    with tarfile.open(path, "w:bz2") as archive:
        for member, text in (own | files).items():
            entry = tarfile.TarInfo(member)
            if text.startswith("->"):
                entry.type, entry.linkname = tarfile.SYMTYPE, text[2:]
            else:
                entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    listing = path.with_name("repodata.json")
    known = json.loads(listing.read_text()) if listing.exists() else {"packages": {}}
    packed = path.read_bytes()
    known["packages"][path.name] = about | {
        "sha256": hashlib.sha256(packed).hexdigest(),
        "size": len(packed),
    }
    listing.write_text(json.dumps(known))


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self) -> Any:
        if (
            self.headers["Authorization"]
            == "Basic " + base64.b64encode(b"me:hunter2").decode()
        ):
            return super().send_head()
        self.send_error(401)
        return None


def serve(folder: Path) -> None:
    os.chdir(folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded)
    print(server.server_address[1], flush=True)
    server.serve_forever()


if __name__ == "__main__":
    actions: dict[str, Any] = {"wheel": wheel, "conda": conda, "serve": serve}
    actions[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
