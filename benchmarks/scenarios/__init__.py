"""What is measured. A scenario checks each result and yields raw numbers; `suite` lists them."""
