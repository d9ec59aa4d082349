"""Pictures of envs. Only `drawn` and `episode` are imported before the first frame, and they need no pygame."""

import os

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
