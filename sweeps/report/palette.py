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
