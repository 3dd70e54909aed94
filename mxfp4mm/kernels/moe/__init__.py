"""A layer of experts.

A *choice* is one of a token's experts, and is numbered by its place in the ids. The sort gives each choice a *slot*,
so that an expert's slots follow each other, and cuts those into *row tiles*. A few choices need no sort: each is
its own slot and tile. The *up* multiply gathers its tokens, applies the gate, and writes a row for each slot.
The *down* multiply applies the routing weight, and writes a row for each choice. A token's rows are then added.

In the *batched* layout an exchange has sorted already: each expert has `capacity` rows of x, and a count of those in
use. Each row is then a choice, and its result is the output.
"""
