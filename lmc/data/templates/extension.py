"""Jinja that runs before a template, and writes into the turns' text what that template would leave out.

It is Jinja so that an export can carry it, and transformers then lays a chat out as it was trained. The tags are those
of Hermes and Qwen, which inference servers can parse.
"""

import json
from collections.abc import Collection

# A content is a text or, for a multimodal template, a list of parts.
EXTENSION = r"""
{%- set lmc = namespace(turns=[], moved=false) -%}
{%- set lists_tools = tools and 'tools' in lmc_lacks -%}
{%- if lists_tools and messages[0]['role'] != 'system' -%}
  {%- set messages = [{'role': 'system', 'content': messages[0]['content'][:0]}] + messages -%}
{%- endif -%}
{%- for message in messages -%}
  {%- set own = '' if message.get('content') is none else message['content'] -%}
  {%- set turn = namespace(role=message['role'], before='', after='', message=message) -%}
  {%- if loop.first and lists_tools -%}
    {%- set turn.after = '\n\n<tools>\n' if own else '<tools>\n' -%}
    {%- for tool in tools -%}
      {%- set turn.after = turn.after + tool.get('function', tool) | tojson(separators=(',', ':')) + '\n' -%}
    {%- endfor -%}
    {%- set turn.after = turn.after + '</tools>' -%}
  {%- endif -%}
  {%- if message.get('tool_calls') and 'calls' in lmc_lacks -%}
    {%- for call in message['tool_calls'] -%}
      {%- set call = call.get('function', call) -%}
      {%- set arguments = call['arguments'] if call['arguments'] is string else call['arguments'] | tojson -%}
      {%- set written = '{"name": ' + call['name'] | tojson + ', "arguments": ' + arguments + '}' -%}
      {%- set gap = '\n' if turn.after or (own and own[-1] != '\n') else '' -%}
      {%- set turn.after = turn.after + gap + '<tool_call>\n' + written + '\n</tool_call>' -%}
    {%- endfor -%}
    {%- set turn.message = message.items() | rejectattr(0, 'eq', 'tool_calls') | list -%}
  {%- endif -%}
  {%- if turn.role == 'tool' and 'results' in lmc_lacks -%}
    {%- set turn.role = 'user' -%}
    {%- if '<tool_response>' not in own -%}
      {%- set turn.before = '<tool_response>\n' -%}
      {%- set turn.after = '\n</tool_response>' -%}
    {%- endif -%}
  {%- elif turn.role == 'system' and 'system' in lmc_lacks -%}
    {%- set turn.role = 'user' -%}
  {%- endif -%}
  {%- set moved = turn.role != message['role'] -%}
  {%- set earlier = own[:0] -%}
  {%- if (moved or lmc.moved) and lmc.turns and lmc.turns[-1]['role'] == turn.role -%}
    {%- set earlier = lmc.turns[-1]['content'] -%}
    {%- set turn.before = '\n\n' + turn.before -%}
    {%- set lmc.turns = lmc.turns[:-1] -%}
  {%- endif -%}
  {%- if own is not string -%}
    {%- set turn.before = [{'type': 'text', 'text': turn.before}] if turn.before else [] -%}
    {%- set turn.after = [{'type': 'text', 'text': turn.after}] if turn.after else [] -%}
  {%- endif -%}
  {%- set written = earlier + turn.before + own + turn.after -%}
  {%- set lmc.turns = lmc.turns + [dict(turn.message, role=turn.role, content=written)] -%}
  {%- set lmc.moved = moved -%}
{%- endfor -%}
{%- set messages = lmc.turns -%}
{%- set tools = none if lists_tools else tools -%}
{{- '' }}"""

# A processor hands its template lists of parts. As in a record, a medium becomes its tag.
JOINING = r"""{%- set lmc_joined = namespace(turns=[]) -%}
{%- for message in messages -%}
  {%- if message.get('content') is sequence and message['content'] is not string -%}
    {%- set turn = namespace(text='') -%}
    {%- for part in message['content'] -%}
      {%- set turn.text = turn.text + (part['text'] if part['type'] == 'text' else '<' + part['type'] + '>') -%}
    {%- endfor -%}
    {%- set message = dict(message, content=turn.text) -%}
  {%- endif -%}
  {%- set lmc_joined.turns = lmc_joined.turns + [message] -%}
{%- endfor -%}
{%- set messages = lmc_joined.turns -%}
{{- '' }}"""


def taking_parts(source: str) -> str:
    """A template for texts, made to take lists of parts as well."""
    return JOINING + source.replace(JOINING, "")


def extended(source: str, lacks: Collection[str]) -> str:
    """The template, with a layout for those of tools, calls, results and system that it `lacks`."""
    return f"{{%- set lmc_lacks = {json.dumps(sorted(lacks))} -%}}{EXTENSION}{source}" if lacks else source
