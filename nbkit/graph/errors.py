"""The error for what nbkit will not do."""

NOTHING_RECORDED = "Nothing has been recorded. Start with `%immediate_on`, then run your code."


class Refusal(Exception):
    """nbkit cannot do this correctly. The message says where, and what to do instead."""

    __module__ = "nbkit"

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through nbkit's insides.
        return f"Refusal: {self}".splitlines()
