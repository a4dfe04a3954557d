"""Colours that stay apart under every common colour blindness. Each outcome also has a shape of its own."""

from stability import Outcome

# Hues of Okabe and Ito, darkened to stand out on the maps.
OUTCOME_COLOURS = {
    Outcome.STABLE: "#0072b2",
    Outcome.SLOW: "#6b6b6b",
    Outcome.COLLAPSED: "#8f2d00",
    Outcome.EXPLODED: "#a23b78",
    Outcome.NON_FINITE: "#000000",
    Outcome.ERROR: "#009e73",
}
# Matplotlib's names for the shapes, which the page uses too.
OUTCOME_SHAPES = {
    Outcome.STABLE: "o",
    Outcome.SLOW: "D",
    Outcome.COLLAPSED: "v",
    Outcome.EXPLODED: "^",
    Outcome.NON_FINITE: "X",
    Outcome.ERROR: "s",
}
OUTCOME_MEANINGS = {
    Outcome.STABLE: "learned",
    Outcome.SLOW: "healthy, but too little progress",
    Outcome.COLLAPSED: "finite, but the model was wrecked",
    Outcome.EXPLODED: "the loss rose and stayed high",
    Outcome.NON_FINITE: "NaN or Inf appeared",
    Outcome.ERROR: "crashed; left out of the fit",
}
SAFE = "#cfe6f5"
UNSURE = "#fffdf5"  # the risk is under 5%, but not with 95% confidence
RISK_SHADES = ("#fff0d6", "#fedcab", "#fcc283", "#f7a766", "#ee8c52")  # one hue, darker from each of RISK_LEVELS on
UNKNOWN = "#e6e6e6"
INK = "#1c1c1c"
HATCH = "#7d8b94"
YOURS, RECOMMENDED = "#ffffff", "#f0e442"

# The pages' colours, by the names that their style sheet uses.
LIGHT = {
    **{"paper": "#ffffff", "panel": "#f4f5f6", "rule": "#d4d4d4", "ink": INK, "quiet": "#555555", "alarm": "#a8200d"},
    **{"safe": SAFE, "unsure": UNSURE, "unknown": UNKNOWN, "hatch": HATCH, "a": "#0072b2", "b": "#c45100"},
    **{"yours": YOURS, "recommended": RECOMMENDED, "outline": INK},
    **{f"risk{level}": shade for level, shade in enumerate(RISK_SHADES)},
    **{str(outcome): colour for outcome, colour in OUTCOME_COLOURS.items()},
}
# The same hues. Here a higher risk is brighter, and the marks are light.
DARK = LIGHT | {
    **{"paper": "#16181b", "panel": "#24272c", "rule": "#44484e", "ink": "#e8e8e8", "quiet": "#b0b4ba"},
    **{"safe": "#17405e", "unsure": "#1d1f22", "unknown": "#3a3c40", "a": "#6cc0f5", "b": "#ffa35c"},
    **{"risk0": "#3d2c12", "risk1": "#553712", "risk2": "#6e4210", "risk3": "#874c0d", "risk4": "#9f560a"},
    **{"stable": "#6cc0f5", "slow": "#bdbdbd", "collapsed": "#ffc9a3", "exploded": "#ffb3e0"},
    **{"non_finite": "#ffffff", "error": "#5fe0b8"},
}
