"""Mixed-precision training of vision models from Hydra configs.

The public interface is the commands, their config keys and the files they write. Every Python
module of this package is internal, and may change in any release.
"""

from pathlib import Path

__version__ = "0.1.0"

# In a clone, conf/, data/, engine/ and models/ lie beside this folder; installed, inside it.
_package = Path(__file__).resolve().parent
if not (_package / "engine").is_dir():
    __path__.append(str(_package.parent))
