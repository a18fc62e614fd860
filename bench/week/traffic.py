"""Makes three kinds of model-written traffic: requests for Python, and questions on travel in English and in French."""

import json
import random
from importlib.resources import files

# Each list is written as its items with a slash between them.
_ENGLISH = {
    "who": "My sister and I are/We are/Two colleagues are/My parents are/Our class is/A friend of mine is/My family is",
    "place": "Lisbon/Kyoto/Oslo/Cairo/Lima/Prague/Hanoi/Dublin/Nairobi/Quebec/Seville/Athens/Krakow/Sydney/Havana/"
    "Iceland/Sicily/Morocco/Scotland/Patagonia/Vienna/Istanbul/Bangkok/Chicago/Amsterdam/Crete/Nepal/Alaska",
    "month": "January/February/March/April/May/June/July/August/September/October/November/December",
    "liking": "museums/hiking/street food/old churches/beaches/live music/markets/cycling/bird watching/castles/"
    "photography/boat trips/wine/gardens/football/modern art",
    "worry": "the budget is tight/one of us uses a wheelchair/nobody can drive/there is a toddler/crowds are a problem/"
    "the flight lands at night/a dog is coming too/two of us are vegetarian/the heat is a concern",
    "question": "What should go in the suitcase/Which area is best to stay in/How does one get around/What is worth "
    "seeing first/Which local dishes are a must/How much cash is needed/What would a good first day look like/"
    "Which mistakes do visitors make/Is a day trip a good idea/What should be booked in advance",
}
_FRENCH = {
    "who": "Ma sœur et moi partons/Nous allons/Deux collègues partent/Mes parents vont/Notre classe part/Un ami va",
    "place": "à Lisbonne/à Kyoto/à Oslo/au Caire/à Lima/à Prague/à Dublin/au Québec/à Séville/à Athènes/à Sydney/"
    "en Islande/en Sicile/au Maroc/en Écosse/à Vienne/à Istanbul/en Crète/au Népal/en Bretagne/à Lyon/en Corse",
    "month": "janvier/février/mars/avril/mai/juin/juillet/août/septembre/octobre/novembre/décembre",
    "liking": "les musées/la randonnée/la cuisine de rue/les vieilles églises/les plages/les concerts/les marchés/"
    "le vélo/les châteaux/la photographie/les promenades en bateau/le vin/les jardins/l'art moderne",
    "worry": "le budget est serré/personne ne conduit/il y a un bébé/la foule nous fatigue/l'avion arrive la nuit/"
    "le chien vient aussi/nous sommes végétariens/la chaleur nous inquiète",
    "question": "Que faut-il mettre dans la valise/Dans quel quartier faut-il dormir/Comment se déplacer sur place/"
    "Que faut-il voir en premier/Quels plats faut-il goûter/Combien d'argent faut-il prévoir/Comment organiser la "
    "première journée/Quelles erreurs faut-il éviter/Que faut-il réserver à l'avance",
}
_FORMS = {
    "travel": (
        _ENGLISH,
        "{who} going to {place} for {days} days in {month}, mostly for {liking}, and {worry}. {question}?",
    ),
    "french": (_FRENCH, "{who} {place} pour {days} jours en {month}, surtout pour {liking}, et {worry}. {question} ?"),
}


def prompts_of(kind: str, count: int) -> list[str]:
    """Return distinct prompts of the kind python, travel or french."""
    rng = random.Random(kind)
    if kind == "python":
        lines = (files("conf") / "prompts/python_tasks.jsonl").read_text().splitlines()
        return rng.sample([json.loads(line)["prompt"] for line in lines], count)
    lists, form = _FORMS[kind]
    found = dict[str, None]()
    while len(found) < count:
        found[
            form.format(days=rng.randint(2, 21), **{key: rng.choice(text.split("/")) for key, text in lists.items()})
        ] = None
    return list(found)
