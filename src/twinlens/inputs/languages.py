"""The FLORES-200 codes by which NLLB's text tower is told a text's language."""

import re

ENGLISH = "eng_Latn"
_PAIRS = """
af afr_Latn  ar arb_Arab  az azj_Latn  be bel_Cyrl  bg bul_Cyrl  ca cat_Latn  cs ces_Latn  da dan_Latn  de deu_Latn
el ell_Grek  en eng_Latn  es spa_Latn  et est_Latn  fa pes_Arab  fi fin_Latn  fr fra_Latn  he heb_Hebr  hi hin_Deva
hr hrv_Latn  hu hun_Latn  hy hye_Armn  id ind_Latn  it ita_Latn  ja jpn_Jpan  ko kor_Hang  lb ltz_Latn  lt lit_Latn
lv lvs_Latn  mk mkd_Cyrl  mn khk_Cyrl  mr mar_Deva  ms zsm_Latn  nl nld_Latn  nn nno_Latn  pl pol_Latn  pt por_Latn
ro ron_Latn  ru rus_Cyrl  sk slk_Latn  sl slv_Latn  sv swe_Latn  ta tam_Taml  te tel_Telu  th tha_Thai  tr tur_Latn
uk ukr_Cyrl  ur urd_Arab  vi vie_Latn  kmr kmr_Latn  mfa zsm_Latn  nb-NO nob_Latn  sr-Cyrl srp_Cyrl
zh-CN zho_Hans  zh-Hans zho_Hans  zh-TW zho_Hant
"""
_COMMON = dict(re.findall(r"(\S+) (\S+)", _PAIRS))
_OURS = _COMMON | {"nb": "nob_Latn", "no": "nob_Latn", "sr": "srp_Cyrl", "zh": "zho_Hans"}
_OURS |= {"zh-Hant": "zho_Hant", "zh-HK": "zho_Hant"}
# FLORES-200 has neither of these two.
_IMMICHS = _COMMON | {"ja": "jpn_Hira", "lv": "lav_Latn"}


def flores_code(language: str) -> str:
    """For a tag such as de or pt-BR. Anything else, such as a code, comes back as it is."""
    return _OURS.get(language) or _OURS.get(language.partition("-")[0], language)


def immichs_code(language: str) -> str:
    return _IMMICHS.get(language) or _IMMICHS.get(language.partition("-")[0], ENGLISH)
