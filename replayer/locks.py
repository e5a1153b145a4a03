from rolltape.traces.locks import locked as locked
