# Several datasets: 'dataset.sources={wikitext2:1,c4:3}'. In evaluation each is a domain, and has no weight.
source: mixture
