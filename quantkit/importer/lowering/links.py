"""Show TensorFlow a user's file or folder under another name."""

import shutil
from pathlib import Path


def link_or_copy(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source.resolve(), target_is_directory=source.is_dir())
    except OSError:
        # Windows makes links only with a privilege, and some file systems have none.
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, link)
