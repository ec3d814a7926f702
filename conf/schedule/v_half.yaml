# Two chunks per stage in a V, with a split backward: about half of 1F1B's stash.
kind: v_half
