"""From a rolled recording to functions of the engine."""
