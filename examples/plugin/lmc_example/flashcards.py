"""--data.format flashcards: records with a `front` and a `back`, of which only the answer is trained."""

from lmc.extend import Example, Fields, FormatContext, Section, Span, option, register, text_of


class CardOptions(Section):
    flip_cards: bool = option(False, "Ask with the back of each card, and train on its front")


@register("format", "flashcards", CardOptions)
def flashcards(fields: Fields, context: FormatContext) -> Example:
    shown, hidden = ("back", "front") if context.options.flip_cards else ("front", "back")
    answer = "" if context.asking and hidden not in fields else text_of(fields, hidden)
    return Example(
        [
            Span(f"Q: {text_of(fields, shown)}\nA:", literal=True),
            Span(f" {answer}", trained=True, literal=True),
            Span(context.tokenizer.end_token, trained=True),
        ]
    )
