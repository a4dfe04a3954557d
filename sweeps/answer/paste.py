"""The lines of code that give a user's model the recommendation."""

from stability import Recommendation, Settings
from stability.settings import show
from sweeps.answer.answer import Answer
from sweeps.tasks import CLIP_ATTRIBUTES, Profile


def keras_lines(result: Answer, recommendation: Recommendation) -> list[str]:
    """Lines that change what must change in a freshly built model. They need nothing from the sweep's folder."""
    settings, profile = recommendation.settings, result.profile
    lines = _optimizer_lines(profile, settings)
    if settings.init_scale != 1 and (indices := [weight.index for weight in profile.scaled]):
        lines += [
            f"if len(model.weights) <= {max(indices)}:  # a model without an input shape has no weights yet",
            f"    model.predict({'x' if profile.rows else 'data'}, steps=1, verbose=0)",
            f"for i in {indices}:  # the randomly drawn weights",
            f"    model.weights[i].assign(model.weights[i] * {settings.init_scale!r})",
        ]
    if schedule_note(result, settings):
        factor = show(profile.own.batch_size / settings.batch_size)
        lines.append(f"# An epoch now has {factor} times the steps: scale your schedule's decay steps to match.")
    size = settings.batch_size
    return [*lines, f"model.fit(x, y, batch_size={size})" if profile.rows else f"model.fit(data)  # batched by {size}"]


def schedule_note(result: Answer, settings: Settings) -> str | None:
    """What another batch size does to a schedule, which counts steps. None if there is no such effect."""
    own, new = result.profile.own.batch_size, settings.batch_size
    if not result.profile.scheduled or new == own:
        return None
    factor = show(own / new)
    effect = "training would end before the rate has decayed" if new > own else "the rate would decay too early"
    return (
        f"Your learning-rate schedule counts steps. At batch size {new} the same epochs make {factor} times the steps "
        f"that they make at {own}, so {effect}. Multiply its decay steps by {factor}, unless your code derives them "
        "from the batch size. Keep the warm-up's steps, since the sweep measured those."
    )


def _optimizer_lines(profile: Profile, settings: Settings) -> list[str]:
    rate = float(settings.learning_rate)
    lines = []
    if rate != profile.own.learning_rate or "learning_rate" in profile.assumed:
        if profile.scheduled:  # Keras has no way to move a schedule's peak.
            given = f"learning_rate={rate!r}, batch_size={settings.batch_size}, clip={settings.clip!r}"
            return [
                "import stability, sweeps",
                f"settings = stability.Settings({given})",
                f'sweeps.apply(model, settings=settings, clip_mode="{profile.clip_mode}")',
            ]
        lines.append(f"optimizer.learning_rate = {rate!r}")
    if profile.clips_today and profile.own.clip is None:  # It clips in another mode than the swept one.
        lines.append(" = ".join([*(f"optimizer.{name}" for name in CLIP_ATTRIBUTES.values()), "None"]))
    if settings.clip != profile.own.clip:
        lines.append(f"optimizer.{CLIP_ATTRIBUTES[profile.clip_mode]} = {settings.clip!r}")
    inner = 'getattr(model.optimizer, "inner_optimizer", model.optimizer)' if profile.loss_scaled else "model.optimizer"
    return [f"optimizer = {inner}", *lines] if lines else []
