"""Installs the project into .venv, with uv or else pip. venv.sh calls it from the root: install_venv.py EXTRA STAMP."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

VENV = Path(".venv").absolute()
PYTHON = VENV / "bin" / "python"
UNFINISHED = VENV / "unfinished"  # There from before the first change until after the last.


def main(extra: str, stamp: str) -> None:
    VENV.mkdir(exist_ok=True)
    # The installer inherits the lock, so one that outlives us still keeps the next start waiting.
    with (VENV / "install.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another start of roma-mcp to finish installing...", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        stamps = {path.name: path.read_text().strip() for path in VENV.glob("installed-*")}
        moved = any(text.split(" ", 2)[-1] != str(VENV.parent) for text in stamps.values())
        sound = not moved and not UNFINISHED.exists() and works(PYTHON, "-c", "")
        if sound and stamps.get(f"installed-{extra}") == stamp and (VENV / "bin" / "roma-mcp").exists():
            return
        print(f"Installing roma-mcp into {VENV}. This happens once, and can take a few minutes.", flush=True)
        UNFINISHED.touch()
        for name in stamps:
            (VENV / name).unlink()
        if not sound:  # A package that was half unpacked looks installed, so nothing is kept.
            for path in set(VENV.iterdir()) - {UNFINISHED, Path(lock.name)}:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
        wanted = ["--quiet", "--constraint", "constraints.txt", "--editable", f".[{extra}]"]
        subprocess.run([*installer(), *wanted], check=True, pass_fds=[lock.fileno()])
        subprocess.run([PYTHON, "-m", "compileall", "-q", "engine", "toolkits", "server"], check=False)
        for name in {extra, "all"}:  # dev includes all.
            (VENV / f"installed-{name}").write_text(stamp + "\n")
        UNFINISHED.unlink()


def installer() -> list[str | Path]:
    if works("uv", "--version"):
        return ["uv", "pip", "install", "--python", PYTHON, "--compile-bytecode"]
    install = ["install", "--no-user", "--disable-pip-version-check"]
    if works(PYTHON, "-m", "pip", "--version") or works(PYTHON, "-m", "ensurepip", "--default-pip"):
        return [PYTHON, "-m", "pip", *install]
    if works(sys.executable, "-m", "pip", "--version"):  # Debian ships pip and ensurepip apart.
        return [sys.executable, "-m", "pip", "--python", PYTHON, *install]
    sys.exit(f"{sys.executable} has no pip. Install pip or uv, then try again.")


def works(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit("roma-mcp could not be installed; the reason is above. Mend that, then run the same command again.")
    except OSError as error:
        sys.exit(f"roma-mcp could not be installed into {VENV}: {error}. Check the folder's permissions and space.")
    except KeyboardInterrupt:
        sys.exit(130)
