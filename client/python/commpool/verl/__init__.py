"""commpool for verl: see docs/verl.md.

verl imports this in every process once commpool is installed. It does nothing, and imports nothing
heavy, unless COMMPOOL_VERL=1 is set.
"""

from commpool._switch import import_if_on

import_if_on("COMMPOOL_VERL", "commpool.verl._register")
