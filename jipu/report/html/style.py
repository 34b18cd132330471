"""Defines the colours and CSS of the HTML views.

No theme is detected. Text takes the page's colour, surfaces are translucent and the hues are
mid-tones, so a report suits whatever light or dark page it is put in.
"""

GREY = "#8b95a1"
RED = "#e5534b"  # only ever for the memory limit, and what exceeds it
HEAT = "#3d8fc4"
INK = "#10151c"  # for labels on the hues below

TASK_COLOURS = {
    "forward": "#62a0e0",
    "backward": "#e8a54b",
    "weight_gradient": "#5fb89a",
    "forward_backward": "#a891dc",
    "exchange": "#d68fb4",
    "outer": GREY,
}
WORK_COLOURS = {
    "matmul": "#4a7cc0",
    "other ops": "#8dbbe8",
    "collectives": "#d68fb4",
    "transfers": "#e0913a",
    "host": "#b08ad0",
    "idle": GREY + "40",
}
DEPTH_COLOURS = ("#4a7cc0", "#e0913a", "#4fae9b", "#b08ad0", "#a9c46c", "#d68fb4")
CATEGORY_COLOURS = {
    "weights": "#4a7cc0",
    "optimizer_state": "#8dbbe8",
    "gradient_sums": "#4fae9b",
    "inputs": "#a9c46c",
    "stashes": "#e0913a",
    "activations": "#edcb7a",
    "temporaries": "#b08ad0",
    "code": GREY,
}

# Each selector is put under the report's root, so that none reaches the notebook around it. The
# root's class is repeated to outweigh the notebook's own rules for tables and headings.
_ROOT = ".jipu-report.jipu-report.jipu-report"
_MOST_COLUMNS = 20
_RULES = {
    "": "--line:#8b95a147;--wash:#8b95a114;--dim:color-mix(in srgb,currentColor 68%,transparent);"
    "--good:#2da160;--bad:#e5534b;max-width:920px;padding:4px 2px 12px;text-align:left;"
    "font:14px/1.45 system-ui,-apple-system,'Segoe UI',Roboto,Helvetica,Arial,sans-serif;"
    "font-variant-numeric:tabular-nums;white-space:normal;overflow-wrap:anywhere",
    "h2,h3,h4,p,ul": "margin:0;padding:0;border:0;color:inherit;line-height:1.35;text-align:left",
    "h2": "font-size:21px;font-weight:650",
    "h3": "font-size:16px;font-weight:650;margin-bottom:4px",
    "h4": "font-size:13px;font-weight:650;margin:16px 0 2px",
    "ul": "margin-top:12px;padding-left:18px;font-size:13px;color:var(--dim)",
    "code": "font:12px ui-monospace,SFMono-Regular,Menlo,Consolas,monospace;color:inherit;"
    "background:none;padding:0;border:0",
    "svg": "display:block;width:100%;height:auto;max-width:none",
    "summary": "cursor:pointer;display:list-item;font-size:13px;font-weight:600;margin-top:10px",
    "table": "border-collapse:collapse;border:0;width:100%;margin:6px 0 0;font-size:13px;"
    "table-layout:auto;color:inherit",
    "thead,tbody tr": "background:none;border:0",
    "th,td": "padding:4px 14px 4px 0;border:0;border-bottom:1px solid var(--line);max-width:none;"
    "text-align:left;vertical-align:baseline;background:none;overflow-wrap:normal",
    "td code": "overflow-wrap:anywhere",
    "th": "font-size:12px;font-weight:500;color:var(--dim)",
    ".jipu-number": "text-align:right;white-space:nowrap",
    ".jipu-fallback": "display:none",
    ".jipu-scroll": "overflow-x:auto",
    ".jipu-scroll>svg": "min-width:400px",
    ".jipu-choices": "margin:4px 0;color:inherit",
    ".jipu-section": "margin-top:22px;padding-top:16px;border-top:1px solid var(--line)",
    ".jipu-remark": "font-size:13px;color:var(--dim);margin:2px 0 8px",
    ".jipu-verdict": "--tone:#8b95a1;margin:10px 0 0;padding:11px 16px;border-radius:6px;"
    "border-left:4px solid var(--tone);background:color-mix(in srgb,var(--tone) 12%,transparent)",
    ".jipu-verdict strong": "font-size:17px;font-weight:650",
    ".jipu-verdict p+p": "margin-top:3px",
    ".jipu-fits": "--tone:var(--good)",
    ".jipu-overflows": "--tone:var(--bad)",
    ".jipu-better": "font-weight:600;color:color-mix(in srgb,var(--good) 75%,currentColor)",
    ".jipu-worse": "font-weight:600;color:color-mix(in srgb,var(--bad) 80%,currentColor)",
    ".jipu-figures": "display:flex;flex-wrap:wrap;gap:10px;margin-top:10px",
    ".jipu-figures>p": "flex:1 1 auto;padding:9px 12px;border-radius:6px;background:var(--wash)",
    ".jipu-figures b": "display:block;font-size:19px;font-weight:600",
    ".jipu-figures small": "display:block;font-size:12px;color:var(--dim)",
    ".jipu-badge": "font-size:11px;font-weight:500;padding:1px 8px;margin-left:4px;"
    "border-radius:10px;vertical-align:2px;white-space:nowrap",
    ".jipu-modelled": "border:1px dashed #8b95a1;color:var(--dim)",
    ".jipu-compiled": "border:1px solid #8b95a1",
    ".jipu-measured": "border:1px solid #2f6fb5;background:#2f6fb5;color:#fff",
    ".jipu-legend": "display:flex;flex-wrap:wrap;gap:2px 16px;font-size:12px;margin:6px 0",
    ".jipu-legend i": "font-style:normal;color:var(--dim)",
    ".jipu-key": "white-space:nowrap",
    ".jipu-key svg": "display:inline;width:10px;height:10px;margin-right:2px;vertical-align:-1px",
    ".jipu-pair": "display:grid;grid-template-columns:repeat(auto-fit,minmax(400px,1fr));"
    "gap:0 24px",
    ".jipu-pair h4": "margin-top:6px",
    ".jipu-pair .jipu-verdict": "margin:4px 0 6px",
    ".jipu-pair strong": "font-size:15px",
    "pre": "margin:0;padding:10px 14px;border-radius:6px;background:var(--wash);color:inherit;"
    "white-space:pre-wrap;user-select:all",
    ".jipu-wide": "display:flex;align-items:flex-start",
    ".jipu-wide>div:first-child": "flex:none",
    ".jipu-wide .jipu-scroll>svg": "width:auto;min-width:0",
    # A table that sorts is a grid, since only the cells of a grid can be put in another order.
    ".jipu-sorts table": "display:grid;grid-template-columns:repeat(var(--columns),auto)",
    ".jipu-sorts thead,.jipu-sorts tbody,.jipu-sorts tr": "display:contents",
    ".jipu-sorts input": "position:absolute;opacity:0;pointer-events:none",
    ".jipu-sorts label": "position:relative;cursor:pointer;white-space:nowrap",
    ".jipu-sorts th:has(:checked)": "color:inherit;font-weight:700;border-color:currentColor",
    ".jipu-sorts th:has(:focus-visible)": "text-decoration:underline",
    **{
        f".jipu-sorts:has(th:nth-child({n}) :checked) td": f"order:var(--r{n})"
        for n in range(1, _MOST_COLUMNS + 1)
    },
}
CSS = "".join(
    ",".join(f"{_ROOT} {part}".strip() for part in selector.split(",")) + f"{{{rule}}}"
    for selector, rule in _RULES.items()
)

# Only for a file of its own.
PAGE_CSS = (
    ":root{color-scheme:light dark}"
    "body{max-width:924px;margin:0 auto;padding:24px;background:#fff;color:#1c2128}"
    "@media(prefers-color-scheme:dark){body{background:#14171c;color:#e2e6eb}}"
)
