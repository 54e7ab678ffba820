//! How closely one field of like lines can be compared.

/// Two or three controls show only a part of the spread that float atomics have.
const SPREAD_MARGIN: f64 = 10.0;
/// A field that differs by more than this share between controls is no result that can be compared.
const WIDEST_SPREAD: f64 = 0.01;
/// Errors that are printed as `3e-7` vary by their own size.
const NEGLIGIBLE: f64 = 1e-5;

#[derive(Clone, Copy)]
pub struct Column {
    pub tolerance: f64,
    /// It is compared in so many of the first lines.
    pub lines: usize,
}

impl Column {
    /// `rows` has, for each line, what each control printed there.
    pub fn learn(rows: &[Vec<&str>], tolerance: f64) -> Column {
        let spread_of = |row: &Vec<&str>| {
            let mut others = row.iter().filter(|it| !agree(it, row[0], tolerance.min(NEGLIGIBLE)));
            others.try_fold(0.0, |widest: f64, other| {
                let (a, b) = decimals(other, row[0])?;
                Some(widest.max((a - b).abs() / a.abs().max(b.abs())))
            })
        };
        let spreads: Option<Vec<f64>> = rows.iter().map(spread_of).collect();
        // Whole numbers that vary in one line may have agreed in the others by chance.
        let spreads = spreads.unwrap_or_default().into_iter();
        let close: Vec<f64> =
            spreads.take_while(|&it| it <= WIDEST_SPREAD.max(tolerance)).collect();
        // Trainings drift apart step by step, and another may do so sooner than the controls did.
        let lines = if close.len() == rows.len() { rows.len() } else { close.len() / 2 };
        let widest = close.into_iter().fold(0.0, f64::max);
        Column { tolerance: tolerance.max(SPREAD_MARGIN * widest), lines }
    }

    pub fn accepts(self, line: usize, got: &str, expected: &str) -> bool {
        line >= self.lines || agree(got, expected, self.tolerance)
    }
}

/// Two whole numbers are counts or checksums, and have no tolerance.
fn decimals(a: &str, b: &str) -> Option<(f64, f64)> {
    let is_decimal = |text: &str| text.contains('.') || text.rfind(['-', '+']) > Some(0);
    (is_decimal(a) || is_decimal(b)).then(|| a.parse().ok().zip(b.parse().ok())).flatten()
}

fn agree(a: &str, b: &str, tolerance: f64) -> bool {
    // A value near the middle between two printed ones may round to either.
    let least = (1.001 * last_digit(a).min(last_digit(b))).max(NEGLIGIBLE.min(tolerance));
    let is_close =
        |(a, b): (f64, f64)| (a - b).abs() <= least.max(tolerance * a.abs().max(b.abs()));
    a == b || tolerance > 0.0 && decimals(a, b).is_some_and(is_close)
}

/// The worth of a number's last digit. A short one, as `3.0` or `0.5`, may be a count or a share.
fn last_digit(number: &str) -> f64 {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let is_short = places == 0 || digits.bytes().filter(u8::is_ascii_digit).count() < 3;
    if is_short { 0.0 } else { 10_f64.powf(exponent.parse().unwrap_or(0.0) - places as f64) }
}
