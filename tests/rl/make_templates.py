"""Stores where TRL stops, and how it parses some turns, under each of its own chat templates.

Needs the `compare` extra: `python -m tests.rl.make_templates`.
"""

import json

import jinja2
from trl import chat_template_utils as trl

from tests.rl import speakers, templates


def end_of_turn(tokenizer):
    try:
        token = trl.get_chat_template_end_of_turn_token_id(tokenizer)
    except jinja2.TemplateError:
        return None
    return None if token is None else tokenizer.convert_ids_to_tokens(token)


def messages(tokenizer, end):
    """For each turn. None if TRL has no parser for this template, or it cannot express tools."""
    try:
        trl.add_response_schema(tokenizer)
    except ValueError:
        return None
    if not trl.supports_tool_calling(tokenizer):
        return None
    tools = [templates.add]
    prompt = tokenizer.apply_chat_template(
        templates.QUESTION, tools, add_generation_prompt=True, return_dict=False
    )
    turns = (speakers.ids_of(tokenizer, [*turn, end]) for turn in templates.TURNS)
    return [trl.parse_response(tokenizer, turn, prompt, tools) for turn in turns]


if __name__ == "__main__":
    version, texts = templates.installed()
    parsed, found = [], {}
    for name, text in texts.items():
        tokenizer = templates.tokenizer_for(text)
        end = end_of_turn(tokenizer)
        own = messages(tokenizer, end or templates.EOS)
        if own not in parsed:
            parsed.append(own)
        found[name] = {"end": end, "messages": parsed.index(own)}
    stored = {"trl": version, "templates": found, "messages": parsed}
    templates.STORED.write_text(json.dumps(stored, ensure_ascii=False) + "\n", encoding="utf-8")
