//! A wrong result: how many outputs, where, and what they hold.

use crate::recipe::{Buffer, Recipe};
use crate::verdict::{WrongElement, WrongResult};

pub fn evidence(wrong: &WrongResult, recipe: Option<&Recipe>) -> Vec<String> {
    let mut sentences = Vec::new();
    let output = wrong.controlled_output;
    sentences.extend(output.map(|output| {
        format!(
            "The output `{}` has no exact reference, and was compared with that of a control: the \
             same call with the same algorithm, run alone on a clean workspace. Either may be at fault.",
            output.name()
        )
    }));
    if wrong.wrong > 0 {
        let verb = if wrong.wrong == 1 { "is" } else { "are" };
        sentences.push(format!(
            "No call reported an error, yet {} of {} outputs {verb} wrong.",
            wrong.wrong, wrong.outputs
        ));
        sentences.push(region(wrong, recipe));
    }
    match wrong.unwritten {
        0 => {}
        all if all == wrong.wrong => sentences
            .push("None of them was written: they hold what they held before the launch.".into()),
        some => sentences.push(format!("{some} of them were never written.")),
    }
    if wrong.out_of_bounds > 0 {
        sentences.push(format!(
            "Padding or the guard zones around the buffers were overwritten, in {} places.",
            wrong.out_of_bounds
        ));
    }
    if !wrong.elements.is_empty() {
        let first: Vec<String> =
            wrong.elements.iter().take(2).map(|it| element(it, output)).collect();
        sentences.push(format!("{}.", first.join("; ")));
    }
    if let Some(tail) = wrong.missing_tail {
        let k = recipe
            .and_then(|it| it.problem().ok())
            .map(|it| format!(" of {}", it.k))
            .unwrap_or_default();
        sentences.push(format!(
            "Each wrong value that was sampled is the exact sum without the last {tail}{k} terms of K."
        ));
    }
    if wrong.launch > 0 || wrong.wrong_launches > 1 {
        let others = match wrong.wrong_launches {
            ..=1 => "the only wrong one".into(),
            count => format!("the first of {count} wrong ones"),
        };
        sentences
            .push(format!("These figures are of launch {} of the burst, {others}.", wrong.launch));
    }
    let exact = "This is no rounding difference. The inputs are small integers, chosen so that \
                 every order of summation gives the same bits.";
    let slack = recipe.and_then(|it| it.problem().ok()?.slack());
    let basis = match output {
        Some(Buffer::BiasGradient) => {
            "This is far beyond rounding: a bias gradient may differ from its control by 1/32 of \
             its size, and of the size of such a sum."
                .into()
        }
        Some(_) => format!("{exact} They give no NaN and nothing huge."),
        None if slack > Some(0.0) => {
            format!(
                "{exact} The values that are expected are ReLU's, from which GELU is at most 0.16 away."
            )
        }
        None => exact.into(),
    };
    vec![sentences.join(" "), basis]
}

fn region(wrong: &WrongResult, recipe: Option<&Recipe>) -> String {
    let range = |name: &str, [first, last]: [u32; 2]| match first == last {
        true => format!("{name} {first}"),
        false => format!("{name}s {first}-{last}"),
    };
    let mut text = format!(
        "The errors lie in {} and {}",
        range("row", wrong.rows),
        range("column", wrong.columns)
    );
    // The smallest aligned power of two that holds the range, as a kernel's tiles are laid out.
    let tile = |[first, last]: [u32; 2]| 1_u64 << (u32::BITS - (first ^ last).leading_zeros());
    let (height, width) = (tile(wrong.rows), tile(wrong.columns));
    let is_part = |recipe: &Recipe| {
        recipe.problem().is_ok_and(|it| height < it.m.into() || width < it.n.into())
    };
    let is_d = wrong.controlled_output.is_none_or(|output| output == Buffer::D);
    if is_d && wrong.wrong > 1 && height.max(width) <= 256 && recipe.is_some_and(is_part) {
        text += &format!(", within one aligned tile of {height} x {width}");
    }
    text + "."
}

fn element(element: &WrongElement, controlled: Option<Buffer>) -> String {
    let WrongElement { batch, row, column, expected, control, got, unwritten } = *element;
    let batch = if batch > 0 { format!(" of batch {batch}") } else { String::new() };
    let got = match got {
        _ if unwritten => "was never written".into(),
        Some(value) if value.abs() < 1e15 => format!("is {value}"),
        Some(value) => format!("is {value:e}"),
        None => "is NaN or infinite".into(),
    };
    let Some(name) = controlled.map(Buffer::name) else {
        return format!("D[{row}, {column}]{batch} should be {expected} and {got}");
    };
    let control = control.map_or("NaN or infinite".into(), |value| format!("{:?}", value as f32));
    format!("`{name}[{row}, {column}]`{batch} {got}, and is {control} in the control")
}
