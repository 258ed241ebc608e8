"""NeMo's task records: named fields that fill the slots of their task's template."""

from collections.abc import Sequence

from lmc.config.data import SLOT, TaskTemplate
from lmc.data.example import Example, Span
from lmc.data.formats import FormatContext
from lmc.data.records import BadRecord, Fields, text_of
from lmc.errors import UserError, suggestion
from lmc.plugins import register


@register("format", "tasks")
def tasks(fields: Fields, context: FormatContext) -> Example:
    task, spans = _task_of(fields, context.task_templates), list[Span]()
    all_trained = not (task.answer_only_loss or context.asking)
    template = task.prompt_template.rstrip() if task.answer_only_loss else task.prompt_template
    for index, name in enumerate(SLOT.split(template)):
        if index % 2 == 0:  # the text between two slots
            spans.append(Span(name, all_trained))
        elif name != task.answer_field:
            text = "" if fields.get(name) is None else text_of(fields, name)
            spans.append(Span(text, all_trained, literal=True, expendable=name == task.truncate_field))
        else:  # The spaces before an answer are part of it, as most tokenizers join them to the next word.
            before = spans.pop().text
            spans.append(Span(before.rstrip(" "), all_trained))
            if context.asking:
                break
            text = before[len(spans[-1].text) :] + text_of(fields, name)
            spans.append(Span(text, True, literal=True, expendable=name == task.truncate_field))
    for order, strip in ((1, str.lstrip), (-1, str.rstrip)):  # NeMo strips spaces from both ends of the whole.
        for index in range(len(spans))[::order]:
            spans[index] = spans[index]._replace(text=strip(spans[index].text, " "))
            if spans[index].text:
                break
    if not context.asking:
        return Example([*spans, Span(context.tokenizer.end_token, True)], keep_whole=True)
    answer = task.answer_field or ""
    return Example(spans, [text_of(fields, answer)] if isinstance(fields.get(answer), str | bytes) else [])


def _task_of(fields: Fields, templates: Sequence[TaskTemplate]) -> TaskTemplate:
    if not templates:
        raise UserError("Task records need data.task_templates, given in a YAML file")
    known, name = {template.taskname: template for template in templates}, text_of(fields, "taskname")
    if name not in known:
        raise BadRecord(f"data.task_templates has no task {name!r}.{suggestion(name, known)}")
    slots = SLOT.findall(known[name].prompt_template)
    for field, value in fields.items():
        if field not in (*slots, "taskname") and value is not None:
            raise BadRecord(f"the template of task {name} has no slot {{{field}}}.{suggestion(field, slots)}")
    return known[name]
