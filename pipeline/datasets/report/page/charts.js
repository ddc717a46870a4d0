// Draws each chart of parts.py with Plotly, which is stored gzipped to keep the file small.

const { charts } = JSON.parse(document.getElementById("data").textContent);
const TURNS = ["main", "second", "good", "warn", "bad", "muted"];
const FORMATS = { percent: ".1~%", whole: ",d", number: ",.3~r" };

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
// Plotly reads tags in labels, and makes room for a label of any length.
const literal = (text) => text.slice(0, 40).replaceAll("&", "&amp;").replaceAll("<", "&lt;");

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = Uint8Array.from(packed, (character) => character.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
}

function tracesOf(chart, series, tint) {
  const { x, y, low, high } = series;
  const base = { name: literal(series.name), x, y, marker: { color: tint } };
  if (chart.kind === "columns") return [{ ...base, type: "bar", width: chart.bin_width && chart.bin_width * 0.85 }];
  if (chart.kind === "bars") {
    const labels = { texttemplate: "%{x:,}", textposition: "auto", insidetextfont: { color: colour("card") }, hoverinfo: "skip" };
    if (chart.y_unit === "percent") {
      const text = y.map((share) => (share < 0.05 ? "" : `${Math.round(100 * share)}%`));
      Object.assign(labels, { text, texttemplate: "", textposition: "inside", textangle: 0, insidetextanchor: "middle" });
    }
    return [{ ...base, ...labels, type: "bar", orientation: "h", x: y, y: x.map(literal) }];
  }
  const dashed = series.style === "dashed";
  const line = {
    ...base,
    mode: x.length === 1 || (x.length <= 30 && !dashed) ? "lines+markers" : "lines",
    line: { color: tint, dash: dashed ? "dash" : "solid", shape: series.style === "steps" ? "hv" : "linear" },
  };
  if (!low) return [line];
  if (x.length === 1) {
    return [{ ...line, error_y: { array: [high[0] - y[0]], arrayminus: [y[0] - low[0]], color: tint } }];
  }
  const band = {
    x: [...x, ...[...x].reverse()],
    y: [...high, ...[...low].reverse()],
    mode: "none", fill: "toself", fillcolor: `${tint}26`, hoverinfo: "skip", showlegend: false,
  };
  return [band, line];
}

function axisOf(unit, values) {
  const top = Math.max(...values);
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
  if (unit !== "number") axis.tickformat = FORMATS[unit];
  if (unit === "whole" && top - Math.min(...values) < 8 && top < 8) axis.dtick = 1;
  return { ...axis, hoverformat: FORMATS[unit] };
}

function layoutOf(chart, shown) {
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("soft") },
    paper_bgcolor: colour("card"), plot_bgcolor: colour("card"),
    margin: { l: 8, r: 8, t: 8, b: 8, pad: 4 },
    showlegend: shown.length > 1,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1.02, yanchor: "bottom" },
    barmode: "stack", bargap: 0.2, hovermode: "x unified", dragmode: false,
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
  };
  if (chart.kind === "bars") {
    const yaxis = { type: "category", autorange: "reversed", automargin: true, dtick: 1 };
    return { ...layout, bargap: 0.35, xaxis: { visible: false }, yaxis };
  }
  const xs = shown.flatMap((series) => series.x);
  const xaxis = { ...axisOf(chart.x_unit, xs), showgrid: false, title: { text: chart.x_title, standoff: 8 } };
  if (chart.x_unit === "whole" && Math.max(...xs) - Math.min(...xs) < 8) xaxis.dtick = 1;
  if (chart.x_unit === "percent") xaxis.autorangeoptions = { include: [0, 1] };
  const yaxis = { ...axisOf(chart.y_unit, shown.flatMap((series) => series.y)), rangemode: "tozero" };
  return { ...layout, xaxis, yaxis };
}

function draw(place, chart) {
  if (chart.kind === "bars") place.style.height = `${Math.max(260, 26 * (chart.series[0].x.length + chart.series.length - 1))}px`;
  const spare = TURNS.filter((name) => !chart.series.some((series) => series.colour === name));
  let turn = 0;
  const traces = chart.series.flatMap((series) => {
    const tint = colour(series.colour ?? spare[turn++ % spare.length] ?? "muted");
    return series.x.length ? tracesOf(chart, series, tint) : [];
  });
  const layout = layoutOf(chart, chart.series.filter((series) => series.x.length));
  return Plotly.react(place, traces, layout, { displayModeBar: false, responsive: true });
}

async function drawAll() {
  for (const [index, place] of document.querySelectorAll(".chart").entries()) {
    await draw(place, charts[index]);
  }
}

if (charts.length) {
  await loadPlotly();
  await drawAll();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
}
document.body.dataset.charts = "drawn";
