"""Chat templates in the styles of the popular families."""

_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"

LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}<|python_tag|>" + _CALLS + "<|eom_id|>"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# The system prompt moves to the last request, calls need ids, and there is no generation prompt.
MISTRAL = (
    "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[INST] {% if m == last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}{% if m.tool_calls[0].id | length != 9 %}"
    "{{ raise_exception('Ids have 9 characters') }}{% endif %}[TOOL_CALLS]" + _CALLS + "</s>"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ m.content | trim }}" + _CALLS + "<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Only the last answer keeps its reasoning, and gets an empty one if it has none.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set parts = m.content.split('</think>') %}{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] }}" + _CALLS + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The generation prompt is not a prefix of the full text.
R1 = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}" + _CALLS + ""
    "{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>\n{% endif %}"
)
# A tool's result is headed by the name of the call before it.
HARMONY = (
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>{{ loop.previtem.tool_calls[0].function.name }}:{{ m.content }}<|im_end|>"
    "{% else %}<|im_start|>{{ m.role }}:{{ m.content }}" + _CALLS + ""
    "{{ '</s>' if loop.last and m.role == 'assistant' or m.tool_calls else '<|im_end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
NO_MARKER = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"

# A result is written inside the turn that called for it, and that turn's text comes after it.
RESULT_INSIDE = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}</s>"
    "{% elif m.role == 'assistant' %}{% if loop.previtem.role != 'tool' %}<|bot|>{% endif %}"
    + _CALLS
    + "{% if m.tool_calls and not loop.last %}<|result|>{{ loop.nextitem.content }}<|close|>"
    "{% endif %}{% if m.content %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role == 'user' %}<|bot|>{% endif %}"
)
# The tools move to the last request, and a result must follow a call.
TOOLS_MOVE = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == last %}{{ tools | tojson }}{% endif %}<|user|>{{ m.content }}<|bot|>"
    "{% elif m.role == 'tool' %}{% if not loop.previtem.tool_calls %}"
    "{{ raise_exception('No call') }}{% endif %}<|result|>{{ m.content }}<|bot|>"
    "{% else %}{{ m.content }}" + _CALLS + "</s>{% endif %}{% endfor %}"
)
TWO_CLOSERS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|><|open|>{{ m.content }}"
    + _CALLS
    + "<|close|>{% else %}<|user|>{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}"
)
# Nothing closes an answer. The model stops by writing the next header.
HEADERS_ONLY = (
    "{% for m in messages %}"
    "{{ {'user': '<|user|>', 'tool': '<|result|>', 'assistant': '<|bot|>'}[m.role] }}"
    "{{ m.content }}" + _CALLS + "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


def turns(body="{{ m.content }}" + _CALLS, start="{{ tools | tojson if tools }}", prompt=""):
    """A plain template, which renders each message with `body`."""
    return (
        start + "{% for m in messages %}<|open|>{{ m.role }}\n" + body + "</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n" + prompt + "{% endif %}"
    )
