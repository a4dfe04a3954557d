"""The lines of code that give a user's model the recommendation."""

from stability import Recommendation
from sweeps.result import Result
from sweeps.tasks import CLIP_ATTRIBUTES


def keras_lines(result: Result, recommendation: Recommendation) -> list[str]:
    """Lines that give a freshly built model the recommendation: plain Keras where that is enough."""
    settings, profile = recommendation.settings, result.profile
    fit = (
        f"model.fit(x, y, batch_size={settings.batch_size})"
        if profile.rows
        else f"model.fit(data)  # batched by {settings.batch_size}"
    )
    indices = [weight.index for weight in profile.scaled] if settings.init_scale != 1 else []
    create = [
        f"if len(model.weights) <= {max(indices, default=0)}:  # a model without an input shape has no weights yet",
        f"    model.predict({'x' if profile.rows else 'data'}, steps=1, verbose=0)",
    ] * bool(indices)
    if profile.scheduled:
        return [
            "import stability, sweeps",
            f"settings = stability.{settings!r}",
            *create,
            f"sweeps.apply(model, {str(result.folder)!r}, settings=settings)",
            fit,
        ]
    clipping = ", ".join(f"optimizer.{name}" for name in CLIP_ATTRIBUTES.values())
    lines = [
        'optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)'
        if profile.loss_scaled
        else "optimizer = model.optimizer",
        f"optimizer.learning_rate = {float(settings.learning_rate)!r}",
    ]
    if profile.clips_today:
        lines.append(f"{clipping.replace(', ', ' = ')} = None")
    if settings.clip is not None:
        lines.append(f"optimizer.{CLIP_ATTRIBUTES[profile.clip_mode]} = {settings.clip!r}")
    if indices:
        lines += [*create, f"for i in {indices}:  # the randomly drawn weights"]
        lines.append(f"    model.weights[i].assign(model.weights[i] * {settings.init_scale!r})")
    return [*lines, fit]
