// Lays out the blocks that pdf.py passes as JSON. Their text is only ever shown: never call `eval` here.

#let data = json(bytes(sys.inputs.document))
#let colour(name) = rgb(data.colours.at(name))
#let longest-unbroken = 60

#set document(title: data.title)
#set page(
  width: data.page.width * 1pt,
  height: data.page.height * 1pt,
  margin: data.page.margin * 1pt,
  footer: context align(right, text(9pt, colour("muted"), counter(page).display("1 / 1", both: true))),
)
#set text(font: data.fonts, lang: data.language, size: 11pt)
#set par(leading: 0.68em, spacing: 1.25em)
#set list(indent: 4pt, body-indent: 9pt, spacing: 0.85em, marker: ("•", "–", "·"))
#set enum(indent: 2pt, body-indent: 7pt, spacing: 0.85em)
#show heading: set text(colour("accent"))
#show heading: set block(above: 24pt, below: 12pt)
#show heading.where(level: 1): set text(16pt)
#show heading.where(level: 2): set text(13pt)
#show raw: set text(8.5pt)
#show figure.caption: set text(9.5pt, colour("muted"))

// A word that is longer than its line may break anywhere. Otherwise it would run over its neighbour, or off the page.
#let breaking-after(characters, body) = {
  // Japanese and Chinese have no spaces, and their own rules for where a line may break.
  show regex("[^\\s\\u{2e80}-\\u{9fff}\\u{ff00}-\\u{ffef}]{" + str(characters + 1) + ",}"): word => word.text.clusters().map(box).join()
  body
}

#let show-span(span) = {
  if span.reference > 0 {
    let number = super(typographic: false, size: 0.7em, text(colour("link"), span.text))
    return sym.wj + link(label("reference" + str(span.reference)), number)
  }
  let body = if span.code { raw(span.text) } else { span.text.split("\n").map(text).join(linebreak()) }
  if span.bold { body = strong(body) }
  if span.italic { body = emph(body) }
  if span.strike { body = strike(body) }
  if span.link != "" { body = link(span.link, text(colour("link"), body)) }
  body
}

#let show-spans(spans) = [#spans.map(show-span).join()]

#let show-table(item, show-blocks) = {
  let cells(row) = row.zip(item.capacities).map(((cell, capacity)) => breaking-after(capacity, show-blocks(cell)))
  set text(item.font_size * 1pt)
  set par(leading: 0.55em)
  table(
    columns: item.widths.map(width => width * 1fr),
    align: item.columns.map(column => (left: left, center: center, right: right).at(column.alignment)),
    inset: (x: data.page.cell_padding * 1pt, y: 6pt),
    stroke: (_, _) => (bottom: 0.5pt + colour("rule")),
    fill: (_, row) => if row == 0 { colour("accent") },
    table.header(..cells(item.rows.first()).map(cell => text(white, weight: "bold", cell))),
    ..item.rows.slice(1).map(cells).flatten(),
  )
}

#let show-blocks(items) = [#for item in items {
  if item.kind == "Paragraph" {
    par(show-spans(item.spans))
  } else if item.kind == "Heading" and item.level == 0 {
    let title = text(24pt, colour("accent"), weight: "bold", show-spans(item.spans))
    block(width: 100%, inset: (bottom: 12pt), below: 16pt, stroke: (bottom: 1pt + colour("accent")), title)
  } else if item.kind == "Heading" {
    heading(level: item.level, show-spans(item.spans))
  } else if item.kind == "Code" {
    block(width: 100%, fill: colour("tint"), inset: 8pt, radius: 2pt, raw(item.text, block: true))
  } else if item.kind == "Quote" {
    let body = text(colour("muted"), show-blocks(item.blocks))
    block(inset: (left: 12pt, y: 3pt), stroke: (left: 2pt + colour("rule")), body)
  } else if item.kind == "Listing" and item.start == none {
    list(..item.items.map(show-blocks))
  } else if item.kind == "Listing" {
    enum(start: item.start, ..item.items.map(show-blocks))
  } else if item.kind == "Table" {
    show-table(item, show-blocks)
  } else if item.kind == "Picture" {
    let caption = if item.caption != "" { item.caption }
    figure(image(item.file, width: item.width * 1pt, alt: caption), caption: caption, numbering: none)
  } else if item.kind == "Rule" {
    line(length: 100%, stroke: 0.5pt + colour("rule"))
  }
}]

#show: breaking-after.with(longest-unbroken)
#show-blocks(data.blocks)

#set text(9.5pt)
#enum(..data.references.enumerate(start: 1).map(((number, spans)) => {
  [#metadata(none)#label("reference" + str(number))#show-spans(spans)]
}))
