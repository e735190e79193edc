"""Keeps the groups of one file together on the line of `lanes.py`, so that a rank needs few files.

A group may lie in several files, such as one for each camera, which need not end together. Groups
that have all the same files are a **cell**, and cells that are joined by any file are a **chain**.
The chains are shuffled, and so are the groups of each cell. A chain's cells stay in their order,
because each cut in a chain would give some file to one more rank.
"""

import numpy as np

from evenfeed.util.arrays import Ids


def sorted_by_file(line: Ids, files: Ids) -> Ids:
    """`line` is a shuffle of the groups, and `files` has a row of file numbers for each group."""
    cell_files, first_groups, cells = np.unique(
        files, axis=0, return_index=True, return_inverse=True
    )
    cells = cells.ravel()
    begins_chain = np.append(True, np.diff(cell_files, axis=0).all(axis=1))
    chains = np.cumsum(begins_chain)[cells] - 1
    places = np.argsort(line)
    # The earliest place of any of its groups would bring the long chains to the front.
    chain_places = places[first_groups[begins_chain]]
    return np.lexsort((places, cells, chain_places[chains]))
