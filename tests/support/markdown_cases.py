"""What a reader must see of a model's Markdown, in the terminal and on the page alike.

`words` ignores the layout. A link reads as "label (target)".
"""

import random
import re

# Each of these is shown exactly as it was written, wherever it stands in a line.
LITERAL = [
    *("2*3*4", "2 * 3 * 4", "a**2 + b**2", "(a+b)*(c+d)*(e+f)", "x^* + y^*", "长*宽*高", "f(*args, **kwargs)"),
    *("*.py and *.js", "src/**/*.py", "**/build/**", "/*note*/", "count(*) or sum(*)", '"*" or "*"', "int *a, *b;"),
    *("__init__.py", "__main__", "_private_", "snake_case_name", "~/a and ~/b", "~5 to ~9", "a~~b~~c"),
    *(r"\( x \)", r"\[ y_1 + y_2 \]", r"$\{a\}\_b \\ c$", r"C:\dir\_new\*.txt", r"\\host\share", r"^\d+\.\*$"),
    *("&amp; &lt; &copy; &#27; &#x9b;", "List<int>", "<b>bold</b>", "<!-- note -->", "<https://a.example/%41%1B>"),
    *("a[i](x)", "[trap](javascript:alert(1))", "[data](data:text/html,x)", '[a](https://a.example "title")', "[^1]"),
    *(":smile:", "[bold]x[/bold]", "C#", "https://a.example/_a_/b"),
]
# These are shown as written too, at the start of a line.
LITERAL_BLOCKS = [
    *("1. 5. 9.", "1. a\n5. b\n9. c", "1. a\n1. b", "42.", "007. Bond", "3) c\n4) d", "- old\n+ new", "-"),
    *("[1]: https://a.example/b", "See [1].\n\n[1]: https://a.example/b 'Title'", "a\\\nb", "Total\n====="),
    *(">>> 1 + 1\n2", ">= 5", "#include <a.h>", "#", "~~~~^^^\nError", "    # a comment\n    - b", "a | b"),
]
# Each case has the source, what is shown, and what of that is in bold, in italics, struck out or code.
MARKED = [
    ("Some **bold**, *slanted* and `co*de*`.", "Some bold, slanted and co*de*.", ["bold", "slanted", "co*de*"]),
    ("**Note:** ~~gone~~ (*aside*) **Ann**'s", "Note: gone (aside) Ann's", ["Note:", "gone", "aside", "Ann"]),
    ("***both*** and **a *b* c**", "both and a b c", ["both", "a b c"]),
    ("**2*3*4** *see `a* b`*", "2*3*4 see a* b", ["2*3*4", "see a* b"]),
    ("这是**重点**内容", "这是重点内容", ["重点"]),
    ("``a`b`` and ` alone", "a`b and ` alone", ["a`b"]),
    ("*one\ntwo*", "*one two*", []),
]
BLOCKS = [
    ("## Learn C #", "Learn C #"),
    ("* a\n  * b\n\n    c\n* d", "• a • b c • d"),
    ("> a\n>= b", "a >= b"),
    ("> a\n>\n> b\nc", "a b c"),
    ("a\n\n---\n\nb", "a b"),
    ("```python title=a.py\n# x **y** \\( &lt;\n```", "python title=a.py # x **y** \\( &lt;"),
    ("```\na\n    ```\nb\n```", "a ``` b"),
    ("```pycon\nno prompt\n>>> 1", "pycon no prompt >>> 1"),
    ("1. a\n   ```\n   b\n   ```\n7. c", "1. a b 7. c"),
    ("[a *b*](https://a.example/A_(b)%1B)!", "a b (https://a.example/A_(b)%1B)!"),
    ("![picture](https://a.example/p.png)", "picture (https://a.example/p.png)"),
    ("| a | b |\n|---|--:|\n| `x|y` | `x || y` |", "a b x|y x || y"),
    ("| a | b |\n|---|---|\n| `x\\|y` | x \\| y |", "a b x|y x | y"),
    ("| a |\n|---|\n| 1 | 2 | 3 |\n|| 4\nafter", "a 1 2 3 4 after"),
    ("text\na | b\n-|-\n1 | 2", "text a b 1 2"),
]
CASES = [(each, each) for each in LITERAL + LITERAL_BLOCKS] + [case[:2] for case in MARKED] + BLOCKS

_FRAMES = ["{}", "# {}", "- {}", "7. {}", "> {}", "> - {}", "```\n{}\n```", "`x` {}", "| h |\n|---|\n| {} |"]
_SOUP = ["*", "**", "_", "`", "~~", "\n```\n", "\n", "\n\n", "> ", ">", "- ", "1. ", "7) ", "|", "\n|-|\n", "&lt;"]
_SOUP += ["[", "](", ")", "]: ", "<", " ", "    ", "\t", "# ", "=", "\\(", "\\*", "w", "é", "字", "long" * 9]


def words(text):
    return re.sub("[▌│─┼]", " ", text).split()


def framed_literals():
    """Yields each literal inside each kind of block."""
    for frame in _FRAMES:
        for literal in LITERAL:
            yield frame.format(f"so {literal} then"), f"so {literal} then"


def soups(count):
    chance = random.Random(0)
    deep = ["> " * 300 + "w", "- " * 300 + "w", "1. > " * 100 + "w", "*w " * 300, "[" * 300 + "w"]
    wide = "|".join(["long"] * 40) + "\n" + "|".join("-" * 40) + "\n" + "|".join(["字字"] * 41)
    return [*deep, wide, *("".join(chance.choices(_SOUP, k=30)) for _ in range(count))]


def never_markup(text):
    """Gives the characters that no rule may take. They are sorted, since a table's cells wrap side by side."""
    return sorted(re.sub(r"[\s*`~>#|_•▌│─┼-]", "", text))
