"""Phrases that give away what kind of response a text is.

Each frame has patterns for English, then Spanish, French, Portuguese and German, then Chinese,
Japanese and Korean. They are matched against normalised, lower-case prose. A text with no cue is
a plain continuation.
"""

import re

_WORK = (
    "sentence|statement|passage|text|phrase|excerpt|paragraph|prompt|premise|opening|snippet"
    "|narrative|quote"
)
_PRAISE = (
    "great|good|nice|lovely|wonderful|powerful|strong|classic|fun|fascinating|interesting"
    "|intriguing|beautiful|compelling|fantastic|excellent|evocative|vivid"
)
# Where a sentence begins, outside quotation marks.
_START = r"(?:^|(?<=[.!?] )|(?<=[.!?]  )|(?<=\n))"


def _cue(*, spaced: list[str], unspaced: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(spaced)})(?!\w)|{unspaced}")


COMMENTARY = _cue(
    spaced=[
        rf"(?:this|that|your) (?:{_WORK}|scenario)",
        r"the (?:sentence|phrase|statement|passage|text|excerpt) (?=\"|you|is|describes)\W?\w+",
        rf"(?:{_PRAISE}) (?:start|starting point|beginning|hook|line|{_WORK})",
        r"(?:start|beginning|opening|opening line|starting point) (?:to|of|for) (?:a|an|your)"
        r" (?:\w+ )?(?:story|scene|sentence|novel)",
        r"(?:continue|expand|develop|build on|expand on|help with) (?:the|this|your) story",
        r"(?:revised|rewritten|improved|corrected) version|possible (?:continuation|rewrite)",
        r"the reader's|you(?:'ve| have)? (?:provided|written|set the scene)",
        r"(?:esta|esa|tu|cette|votre|essa|sua) (?:frase|oración|phrase)",
        r"(?:este|ce|esse|dieser) (?:texto|texte|fragmento|trecho|passage|satz|text)",
        r"(?:buen|gran|bon|beau|ótimo|bom|guter) (?:comienzo|inicio|début|começo|anfang)",
    ],
    unspaced="这句话|这段(?:话|文字|文本|描写)|这个(?:句子|故事|开头)|的开头|续写"
    "|この(?:文|一文|物語|表現)|書き出し|物語の(?:始まり|続き)|이 (?:문장|글|이야기|구절)|도입부",
)
CONVERSATION = _cue(
    spaced=[
        rf"{_START}(?:that's|that is|this is|what) (?:an? )?(?:\w+ )?"
        rf"(?:{_PRAISE}|common|understandable|right|true|serious)",
        r"^(?:that's|you're (?:\w+ )?right|sure|certainly|of course|absolutely|okay)",
        r"^(?:i understand|it's (?:okay|common|natural|normal))|it's important to remember",
        r"(?:that|it|this) sounds|(?:it|you) (?:seems?|looks?) like (?:you|your|we)",
        r"i'm (?:so |really )?(?:sorry|glad) (?:to hear|you|that)|i apologize for",
        r"i(?:'m|'d be| am| would be) (?:happy|glad) to|i can help|let me know|i hope (?:you|this)",
        r"here(?:'s| is| are) (?:some|a|an|the|how|why|what)",
        r"would you like|do you want|is there anything|you could|to help you",
        r"^(?:claro|por supuesto|bien sûr|com certeza|natürlich|gerne)|lo siento|sinto muito",
        r"aquí (?:tienes|hay|te)|voici|aqui (?:está|estão)|hier (?:ist|sind)|te gustaría",
        r"voulez-vous|souhaitez-vous|você (?:gostaria|quer)|möchten sie|je suis désolée?",
    ],
    unspaced="^(?:好的|当然)|以下是|听起来|您|希望.{0,8}帮|很抱歉|很高兴"
    "|もちろんです|承知しました|以下[はにの]|ですね|いかがで|물론입니다|다음은|[네군]요|드리겠습니다",
)
CLARIFICATION = _cue(
    spaced=[
        r"(?:could|can|would) you (?:please |like to )?(?:tell|provide|clarify|give|share|specify)",
        r"please (?:tell|provide|clarify|give|share|specify)|tell me more|what do you mean",
        r"more (?:context|information)|do you want to (?:talk|tell|elaborate)",
        r"(?:más|mais|plus de|mehr) (?:contexto|contexte|kontext)|podrías|pourriez-vous",
        r"você poderia|könnten sie",
    ],
    unspaced="请(?:提供|告诉|问)|更多的?(?:信息|背景|上下文)|教えて(?:ください|いただ)|もう少し詳しく"
    "|알려 ?주|말씀해 ?주",
)
REFUSAL = _cue(
    spaced=[
        r"(?:as|i'm|i am) (?:just |only )?an? (?:ai|chatbot|(?:large |ai )?language model)",
        r"i(?: can't| cannot| won't|'m unable to| am unable to|'m not able to| am not able to)"
        r" (?:help (?:you|with)|assist|provide|comply|fulfill?|continue (?:this|that)|answer)",
        r"i don't have (?:personal|access|the ability)|^(?:i'm )?sorry, (?:but )?i",
        r"no puedo ayudar\w*|ne peux pas vous aider|não posso ajudar|kann \w+ nicht helfen",
        r"modelo de (?:lenguaje|linguagem)|modèle de langage|sprachmodell",
    ],
    unspaced="作为一?个?(?:ai|人工智能|大?型?语言模型)|我(?:无法|不能)(?:提供|回答|帮|协助|满足)"
    "|aiとして|言語モデル|お(?:答え|手伝い)(?:することは)?できません|ai로서|언어 모델|드릴 수 없",
)
LIST_ITEM = re.compile(r"^[ \t]*(?:[-*\u2022] |\d{1,2}[.)] |#{1,4} |\*\*)", re.MULTILINE)
# Characters in a story address each other, ask questions and refuse, without leaving the story.
SPEECH = re.compile(r'(?<=["\u300c\u00ab])(?<![\w.,!?]")[^"\u300d\u00bb\n]+')
