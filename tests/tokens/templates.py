"""Small chat templates with the habits of real ones. `on` and `off` are empty, but for marking the replies."""

import itertools
import json

import jinja2

SPECIALS = ["<|start|>", "<|end|>", "<|head|>", "<|eot|>", "<|return|>", "<|call|>", "<|turn|>", "[INST]", "[/INST]"]
_CALLS = (
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>"
    "{% endfor %}"
)
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"


def _turns(header, reply_end, other_end, prompt, start="", end="", reply="{{ m.content }}" + _CALLS):
    return (
        f"{start}{_TOOLS}{{% for m in messages %}}{header}"
        f"{{% if m.role == 'assistant' %}}{{{{ on }}}}{reply}{reply_end}"
        f"{{% else %}}{{{{ m.content }}}}{other_end}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{end}{{% endif %}}"
    )


_N = "{{ '\\n' }}"
_ROLE, _ASSISTANT = "<|start|>{{ m.role }}" + _N, "<|start|>assistant" + _N
TEMPLATES = {
    "chatml": _turns(_ROLE, "<|end|>{{ off }}" + _N, "<|end|>" + _N, _ASSISTANT),
    "headers and trimming": _turns(
        "<|start|>{{ m.role }}<|head|>" + _N * 2,
        "<|eot|>{{ off }}",
        "<|eot|>",
        "<|start|>assistant<|head|>" + _N * 2,
        start="{{ bos_token }}",
        reply="{{ m.content | trim }}" + _CALLS,
    ),
    "no generation prompt": _turns(
        "{% if m.role != 'assistant' %}{{ bos_token }}[INST] {% endif %}",
        " {{ eos_token }}{{ off }}",
        " [/INST]",
        "",
        reply=" {{ m.content | trim }}" + _CALLS,
    ),
    "EOS after the last turn": _turns(
        _ROLE, "<|end|>{{ off }}" + _N, "<|end|>" + _N, _ASSISTANT, end="{{ eos_token }}"
    ),
    "thinking only in the last turn": _turns(
        _ROLE,
        "<|end|>{{ off }}" + _N,
        "<|end|>" + _N,
        _ASSISTANT,
        reply="{% if loop.last %}<think></think>{% endif %}{{ m.content }}" + _CALLS,
    ),
    "another token ends the last turn": _turns(
        "<|start|>{{ m.role }}",
        "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last else '<|end|>' }}{{ off }}",
        "<|end|>",
        "<|start|>assistant",
        reply="<|head|>{{ m.content }}" + _CALLS,
    ),
    "a note before the last question": _turns(
        "{% if m.role != 'assistant' %}[INST]"
        "{% if loop.revindex == 1 + (messages[-1].role == 'assistant') %}Be brief. {% endif %}{% endif %}",
        "{{ eos_token }}{{ off }}",
        "[/INST]",
        "",
        start="{{ bos_token }}",
    ),
    "a header after the last turn": _turns(_ROLE, "<|end|>{{ off }}", "<|end|>", _ASSISTANT, end=_ASSISTANT),
    "plain text": _turns("{{ m.role }}: ", _N + "{{ off }}", _N, "assistant: "),
}


def render_with_replies(template, conversation, **specials):
    """The text, and the range of characters of each reply."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    marked = environment.from_string(template).render(on="\1", off="\1", **conversation, **specials)
    edges = list(itertools.accumulate(map(len, marked.split("\1"))))
    return marked.replace("\1", ""), list(zip(edges[:-1:2], edges[1::2], strict=True))


def _reasoning(reply, prompt, question="[INST]{{ m.content }}"):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}<|turn|>{reply}{{% else %}}{question}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>{prompt}{{% endif %}}"
    )


_ANSWER = "{{ m.content.split('</think>')[-1].lstrip() }}"
REASONING_TEMPLATES = {
    "opens a block and drops it": _reasoning(_ANSWER + "<|end|>", "<think>" + _N),
    "closes the block unless thinking": _reasoning(
        _ANSWER + "<|end|>", "<think>{% if not enable_thinking %}</think>{% endif %}"
    ),
    "keeps the last reasoning": _reasoning(
        "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}" + _ANSWER + "<|end|>", ""
    ),
    "the next turn ends a reply": _reasoning(
        "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}</think>" + _ANSWER,
        "<think>",
        question="<|start|>[INST]{{ m.content }}",
    ),
    "its own markup, before calls only": _reasoning(
        "{% if m.tool_calls and m.reasoning %}<|head|>{{ m.reasoning }}<|eot|>{% endif %}"
        + _ANSWER
        + _CALLS
        + "<|end|>",
        "{% if not enable_thinking %}<|head|><|eot|>{% endif %}",
    ),
}
