"""`agspec wrap` puts this folder on PYTHONPATH, so that a known agent program sends AgSpec the files it reads.

Every Python that the command starts runs this file, so it must stay valid and silent even in Python 2. The file
leaves no trace in the environment of that Python's children.
"""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("agspec_import_hook")

here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != here]
rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
if any(rest):
    os.environ["PYTHONPATH"] = os.pathsep.join(rest)

# This file hides the user's own sitecustomize, which must run all the same.
ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError:
    sys.modules[__name__] = ours
