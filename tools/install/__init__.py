"""Both ways of installing, each followed by a first answer."""
