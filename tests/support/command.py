import subprocess
import sys

COMMAND = [sys.executable, "-m", "tokenleap"]


def tokenleap(*arguments, stdin=b"", status=0):
    """Runs the command, and returns its standard output and error."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, check=False)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()
