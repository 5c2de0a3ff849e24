"""An external shuffle of documents, in bounded memory."""
