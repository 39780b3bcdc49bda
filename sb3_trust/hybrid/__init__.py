"""Action spaces that SB3's policies cannot act in: Dict, Tuple, and discrete ones with a start or several axes."""
