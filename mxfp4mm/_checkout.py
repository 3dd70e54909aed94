"""Where git makes no symbolic links, `submission.py` here is only the path of the real file. Find that one instead."""

import sys
from pathlib import Path

_FOLDER = Path(__file__).parent
_LINK_TEXT = b"../submission.py"

if (_FOLDER / "submission.py").stat().st_size == len(_LINK_TEXT):
    sys.modules[__package__].__path__.insert(0, str(_FOLDER.parent))
