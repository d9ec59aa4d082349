"""The colours, by meaning."""

Color = tuple[int, int, int]

WHITE: Color = (255, 255, 255)
PAPER: Color = (247, 249, 252)
GRID: Color = (224, 229, 237)
STEEL: Color = (168, 178, 193)
MUTED: Color = (100, 112, 131)
INK: Color = (28, 37, 54)

ROBOT: Color = (33, 99, 222)
TRAIL: Color = (112, 162, 240)
GOAL: Color = (18, 156, 88)
SAFE: Color = (178, 228, 199)
DANGER: Color = (214, 40, 46)
FORBIDDEN: Color = (248, 196, 192)
FILTERED: Color = (238, 140, 16)
BACKUP: Color = (135, 78, 204)
FLAME: Color = (255, 196, 61)


def mix(color: Color, other: Color, share: float) -> Color:
    """`color` with this share of `other`."""
    red, green, blue = (round(a + share * (b - a)) for a, b in zip(color, other, strict=True))
    return red, green, blue
