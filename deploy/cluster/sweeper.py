"""A script that waits for the Ray driver to die, and then clears away what is left of its local Ray cluster.

After a SIGKILL, Ray's agents would stay for a minute, a frozen stage for ever, and the scratch folder with them.
"""

import os
import shutil
import sys
from contextlib import suppress


def main(scratch: str) -> None:
    sys.stdin.buffer.read()  # returns when the Ray driver ends, since only it holds the pipe's other end
    import psutil

    # Ray renames its processes, and an orphan has lost its parent. But each still writes a log in the scratch folder.
    inside = os.path.join(os.path.realpath(scratch), "")
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != os.getsid(0):
                continue
            written = [file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"]
            if any(path.startswith(inside) for path in written):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
