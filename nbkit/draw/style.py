"""Colours and shapes.

The background is transparent and every box has its own light fill, so one picture suits light and
dark pages. What is drawn straight on the page is a middle tone that reads on both.
"""

FONT = "Helvetica,Arial,sans-serif"
INK = "#1f2933"
ON_PAGE = "#778292"
ACCENT = "#2f7de1"
GRADIENT = "#a259d9"
UPDATE = "#d9822b"

# Each look differs in its outline as well as its colour.
LOOKS = {
    "op": {"shape": "box", "style": "rounded,filled", "fillcolor": "#f7f9fb", "color": "#8793a3"},
    "group": {"shape": "box", "style": "filled", "fillcolor": "#e0edfd", "color": "#5b8fd6"},
    "roll": {"shape": "box3d", "style": "filled", "fillcolor": "#e0edfd", "color": "#5b8fd6", "margin": ".1"},
    "input": {"shape": "tab", "style": "filled", "fillcolor": "#ddf5e3", "color": "#47a067"},
    "state": {"shape": "cylinder", "style": "filled", "fillcolor": "#fdf1d0", "color": "#c29a2e"},
    "effect": {"shape": "component", "style": "filled", "fillcolor": "#f0e6fb", "color": "#9b6bcc"},
    "marked": {"shape": "note", "style": "filled", "fillcolor": "#fff7b8", "color": "#b58900"},
    "outdated": {"shape": "box", "style": "filled,diagonals", "fillcolor": "#e4e4e4", "color": "#8a8a8a"},
    "nan": {"shape": "box", "style": "rounded,filled,bold", "fillcolor": "#ffe4cc", "color": "#e8590c"},
    "failed": {"shape": "box", "style": "filled", "fillcolor": "#ffdcdc", "color": "red", "peripheries": "2"},
}  # fmt: skip

TONES = {
    "detail": "#566273",
    "value": "#0b5cad",
    "gradient": "#7b2fb8",
    "marked": "#7a5c00",
    "cost": "#5c1d00",
    "outdated": "#8a5a00",
    "nan": "#b33f00",
    "failed": "#c00000",
}

# From costing nothing to costing the most. Dark text reads on all of them.
SHADES = ("#fbfaf7", "#fff0c2", "#fedd94", "#fdc273", "#fba35f", "#f58660")

PANEL = {"style": "rounded,filled", "fillcolor": "#7f9cc414", "color": "#8fa3bd", "fontcolor": "#39465a"}
TITLE = 'cellpadding="2" bgcolor="#e4eaf3"'
ROLLED_PANEL = {**PANEL, "color": "#5b8fd6", "penwidth": "2"}

ARROWS = {
    "value": {},
    "order": {"style": "invis"},
    "carried": {"style": "dashed", "constraint": "false", "color": "#5b8fd6"},
    "gradient": {"style": "dotted", "color": GRADIENT, "penwidth": "2", "arrowsize": "0.5"},
    "update": {"style": "dashed", "dir": "back", "weight": "0", "color": UPDATE, "penwidth": "1.6"},
}
BACKWARD_ARROW = {"dir": "both", "arrowtail": "empty", "color": GRADIENT, "penwidth": "1.6"}
